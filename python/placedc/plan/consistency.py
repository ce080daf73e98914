"""Whether the parts of a manifest fit each other, so that any plan that opens can be described.

A checksum shows only that the file is as it was written. Nothing here makes a plan safe to run: that takes trust.
"""

import math
from collections.abc import Iterable, Iterator, Sized

from placedc import dtypes
from placedc.errors import LayoutError
from placedc.layout import Layout, as_sbp, placement
from placedc.layout.limits import shape_problem
from placedc.plan.call_sizes import RELATIONS, Condition
from placedc.plan.manifest import Entry, Manifest, PlacedTensor, Shard
from placedc.plan.program import Await, Program, Receive, Release, Run, Send, places_of
from placedc.plan.signature import SIZE_OUTPUT, Signature
from placedc.sizes import SizeError, upper


def inconsistency(manifest: Manifest) -> str | None:
    try:
        return next(_problems(manifest), None)
    except (ValueError, SizeError) as error:  # of a layout or a size that cannot be read
        return str(error)


def _problems(manifest: Manifest) -> Iterator[str]:
    """Each check counts on those before it."""
    workers = set(manifest.workers)
    if not workers or len(workers) < len(manifest.workers) or not manifest.entries:
        yield "it needs an entry, and one or more distinct workers"
    if any(getattr(manifest, worker.device) is None for worker in workers):
        yield "a worker has no code for its device"
    ports = (tensor for entry in manifest.entries for _, tensor in (*entry.arguments, *entry.results))
    tensors = [*ports, *(shard.tensor for shard in manifest.shards)]
    for tensor in {(x.shape, x.dtype_name, x.placement, x.sbp, x.extents): x for x in tensors}.values():
        yield from (f"`{tensor.name}` {problem}" for problem in tensor_problems(tensor))
    for state in manifest.states.values():
        if state.name not in manifest.weights or not workers.issuperset(state.layout.placement.workers):
            yield f"the state `{state.name}` is not among the weights, or not on the plan's workers"
    for shard in manifest.shards:
        if shard.tensor.name not in manifest.weights or not _is_sound(shard):
            yield f"a shard of `{shard.tensor.name}` does not fit its weight"
    for key, encoding in manifest.encodings.items():
        if not all(encoding.fits(manifest.shards[number].tensor.shape) for number in manifest.shards_of.get(key, ())):
            yield f"`{key}` does not fit its encoding"
    for entry in manifest.entries:
        if not _has_signature(entry):
            yield f"the signature of `{entry.name}` does not fit its tensors"
        if any(Condition.parse(text).relation not in RELATIONS for text in entry.conditions):
            yield f"a condition of `{entry.name}` cannot be read"
        for part in entry.overview.parts if entry.overview else ():
            as_sbp(part.sbp)
        for program in entry.programs:
            if program.init and (program.init.workers != program.workers or program.init.init):
                yield f"a program of `{entry.name}` does not fit its init"
            if not {symbol.name for symbol in entry.symbols}.issuperset(program.sizes):
                yield f"a program of `{entry.name}` names a size that no input has"
            for each in program.parts:
                yield from (f"a program of `{entry.name}` {problem}" for problem in _program_problems(manifest, each))


def tensor_problems(tensor: PlacedTensor) -> Iterator[str]:
    if tensor.dtype_name not in dtypes.NAMES:
        yield f"has the unknown dtype {tensor.dtype_name!r}"
    if problem := shape_problem(tensor.shape):
        yield problem
    if tuple(map(upper, tensor.sizes)) != tensor.shape:
        yield "has extents that do not fit its shape"
    try:
        if Layout.of(placement(tensor.placement), tensor.sbp, tensor.sizes) != tensor.layout:
            yield "is split along a negative dimension"
    except LayoutError as error:
        yield f"has an impossible layout: {error}"


def _is_sound(shard: Shard) -> bool:
    if shard.rank not in shard.tensor.layout.placement.coordinates:
        return False
    if (packing := shard.packing) is None:
        return True
    return (
        min(packing.view, default=0) >= 0
        and sorted(packing.order) == list(range(len(packing.view)))
        and math.prod(packing.view) == math.prod(shard.tensor.local_shape(shard.rank))
        and min(packing.width, packing.columns, packing.interleave) > 0
        and math.prod(packing.view) % (packing.columns * packing.interleave) == 0
    )


def _has_signature(entry: Entry) -> bool:
    try:
        signature = Signature.from_json(entry.signature)
        names = sorted(signature.input_names), sorted(signature.output_names)
    except (KeyError, TypeError, ValueError, RecursionError):  # it is JSON of any form
        return False
    inputs = sorted(tensor.name for role, tensor in entry.arguments if role == "input")
    outputs = (tensor.name for role, tensor in entry.results if role == "output")
    return names == (inputs, sorted(name for name in outputs if not name.startswith(SIZE_OUTPUT)))


def _program_problems(manifest: Manifest, program: Program) -> Iterator[str]:
    if not program.workers or not _are_in(program.workers, manifest.workers):
        yield "names a worker that the plan lacks"
    for shards in program.parameters:
        if len(shards) != len(program.workers) or not _are_in(shards, manifest.shards):
            yield "names a shard that the plan lacks"
    if not _are_in(program.stacks, program.results) or not all(
        _are_in(x, program.parameters) for x in program.stacks.values()
    ):
        yield "stacks weights that it lacks"
    code = getattr(manifest, manifest.device_of(program))
    if not _are_in((step.kernel for step in program.steps if isinstance(step, Run)), code.kernels):
        yield "names a kernel that the plan lacks"
    yield from _command_problems(program)


def _command_problems(program: Program) -> Iterator[str]:
    started: set[tuple[str, int]] = set()
    exchange_of: list[int] = []  # of each received piece
    readable: set[int] = set()  # the exchanges between their await and their release
    for step in program.steps:
        if isinstance(step, Send | Receive):
            started.add((step.side, step.exchange))
            exchange_of += [step.exchange] * len(step.pieces) if isinstance(step, Receive) else []
            if any(len(piece.peers) != len(program.workers) for piece in step.pieces):
                yield "does not name a peer for each worker"
        elif isinstance(step, Await):
            if (step.side, step.exchange) not in started:
                yield "waits for an exchange that has not started"
            readable.update([step.exchange] if step.side == "receive" else [])
        elif isinstance(step, Release):
            readable.discard(step.exchange)
        else:
            pieces = [place.number for place in places_of(step) if place.space == "received"]
            if not _are_in(pieces, exchange_of) or any(exchange_of[piece] not in readable for piece in pieces):
                yield "reads a piece before it is received, or after it is released"


def _are_in(positions: Iterable[int], items: Sized) -> bool:
    count = len(items)
    return all(0 <= position < count for position in positions)
