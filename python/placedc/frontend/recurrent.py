"""RNN, GRU and LSTM layers, as scans over time, and packed sequences. They are written in ATen, so autograd sees them.

PyTorch's own decompositions leave out the dropout between layers.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from placedc.errors import CompileError
from placedc.frontend.aten.table import aten
from placedc.frontend.capture.loops import Use, scan
from placedc.frontend.capture.recorder import known_value, untraced

State = tuple[Tensor, ...]  # the hidden state, which is also the output; for an LSTM, then the cell state
Cell = Callable[[Tensor, Tensor, State], State]  # takes the gates' terms from the input and from the hidden state


class _Weights(NamedTuple):
    """Of one layer, in one direction."""

    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None = None


def _tanh_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (input_reset, input_update, input_new), (reset, update, new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (candidate + (input_update + update).sigmoid() * (state[0] - candidate),)


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def _over_time(
    cell: Cell, steps: Tensor, reaches: Tensor | None, state: State, weights: _Weights
) -> tuple[Tensor, State]:
    """Each step's output, and the last state. A sequence keeps its state in a step that it does not reach."""

    def step(use: Use, old: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        bias = None if weights.hidden_bias is None else use(weights.hidden_bias)
        hidden, *memory = cell(rows[0], linear(old[0], use(weights.of_hidden), bias), tuple(old))
        new = [hidden if weights.projection is None else linear(hidden, use(weights.projection)), *memory]
        kept = [x.to(before.dtype) for x, before in zip(new, old, strict=True)]
        return kept if reaches is None else [torch.where(rows[1], *pair) for pair in zip(kept, old, strict=True)], new[
            :1
        ]

    last, (outputs,) = scan(step, state, [steps] if reaches is None else [steps, reaches])
    return outputs, tuple(last)


def _weights_of(parameters: Sequence[Tensor], count: int, has_biases: bool) -> list[_Weights]:
    size = len(parameters) // count
    groups = [parameters[start : start + size] for start in range(0, len(parameters), size)]
    return [
        _Weights(*group) if has_biases else _Weights(group[0], group[1], None, None, *group[2:]) for group in groups
    ]


def _layers(
    cell: Cell,
    x: Tensor,
    batch_sizes: Tensor | None,
    first: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    """The outputs, then the last states. `x` is packed if there are `batch_sizes`."""
    reaches = None
    if batch_sizes is not None:
        x, lengths = _pad(x, batch_sizes, False, 0.0, 0)
        reaches = (torch.arange(x.shape[0])[:, None] < lengths)[..., None].to(x.device)
    x, orders = x.transpose(0, int(batch_first)), [[], [0]][: 1 + bidirectional]  # each flips these dimensions
    states = zip(*(each.unbind() for each in ([first] if isinstance(first, Tensor) else first)), strict=True)
    all_weights = iter(_weights_of(parameters, layers * len(orders), has_biases))
    last_states = []
    for layer in range(layers):
        if layer and dropout and train:
            x = torch.dropout(x, dropout, True)
        directions = []
        for order in orders:
            weights = next(all_weights)
            from_input = linear(x, weights.of_input, weights.input_bias)  # one product for all steps
            reached = None if reaches is None else reaches.flip(order)
            outputs, last = _over_time(cell, from_input.flip(order), reached, next(states), weights)
            directions.append(outputs.flip(order))
            last_states.append(last)
        x = torch.cat(directions, -1)
    x = x.transpose(0, int(batch_first)) if batch_sizes is None else _pack(x, lengths, False)[0]
    return x, *map(torch.stack, zip(*last_states, strict=True))


def _unpacked_layers(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _layers(cell, x, None, *rest)


# ---- Packed sequences: for each step, the rows of the sequences that reach it. The longest sequence comes first.


def _known(lengths: Tensor) -> list[int]:
    if (values := known_value(lengths)) is None:
        raise CompileError(
            "the lengths of packed sequences decide shapes, so they cannot depend on the data: "
            "pass them as a list, or run the padded batch and mask the result"
        )
    with untraced():
        return values.tolist()


def _transposed(counts: Sequence[int]) -> list[int]:
    """How many of the counts are above 0, above 1, and so on. That turns lengths into batch sizes, and back."""
    times = collections.Counter(counts)
    return list(itertools.accumulate(times[count] for count in range(counts[0], 0, -1)))[::-1]


def _places(batch_sizes: Sequence[int], batch: int, device: torch.device) -> Tensor:
    """Where each packed row is in the padded [steps * batch, ...]."""
    return torch.tensor([step * batch + row for step, rows in enumerate(batch_sizes) for row in range(rows)]).to(device)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, counts = x.transpose(0, 1) if batch_first else x, _known(lengths)
    steps, batch = x.shape[:2]
    if len(counts) != batch or counts != sorted(counts, reverse=True) or not 0 < counts[-1] <= counts[0] <= steps:
        raise CompileError(
            f"packing takes {batch} lengths from 1 to {steps}, longest first unless enforce_sorted=False, not {counts}"
        )
    batch_sizes = _transposed(counts)
    return x.flatten(0, 1).index_select(0, _places(batch_sizes, batch, x.device)), torch.tensor(batch_sizes)


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: int) -> tuple[Tensor, Tensor]:
    sizes = _known(batch_sizes)
    steps, batch = max(length, len(sizes)), sizes[0]
    padded = data.new_full((steps * batch, *data.shape[1:]), fill)
    padded = padded.index_copy(0, _places(sizes, batch, data.device), data).unflatten(0, (steps, batch))
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(_transposed(sizes))


_CELLS = {aten.rnn_tanh: _tanh_cell, aten.rnn_relu: _relu_cell, aten.gru: _gru_cell, aten.lstm: _lstm_cell}
# These take the place of their ops, with or without autograd.
RECURRENT: dict[object, Callable[..., tuple[Tensor, ...]]] = {
    **{op.input: functools.partial(_unpacked_layers, cell) for op, cell in _CELLS.items()},
    **{op.data: functools.partial(_layers, cell) for op, cell in _CELLS.items()},
    aten._pack_padded_sequence.default: _pack,
    aten._pad_packed_sequence.default: _pad,
}
