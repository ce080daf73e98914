"""A causal language model from transformers, as a module whose buffers are its static cache."""

import inspect
import math
import mmap
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers
from transformers import cache_utils

from placedc.errors import CompileError
from placedc.frontend.rotary import traceable_rotary
from placedc.frontend.trial import trial_weights

# The dimension of a linear layer's weight that each style in a tensor-parallel plan splits.
_SPLITS = {"colwise": 0, "rowwise": 1, "embedding_rowwise": 0, "embedding_colwise": 1}
_STYLE = re.compile(r"(?:embedding_)?(?:col|row)wise")
# Layers that keep keys and values by position. One that sees a window gets a full cache, and its mask does the rest.
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_TRIAL_TOKENS = 4


@contextmanager
def experts_by(model: transformers.PreTrainedModel, implementation: str) -> Iterator[None]:
    """For eager calls of a mixture. Only "batched_mm" runs on the meta device."""
    before = model.get_experts_implementation()
    model.set_experts_implementation(implementation)
    try:
        yield
    finally:
        model.set_experts_implementation(before)


class CachedDecoder(torch.nn.Module):
    """The model's own submodules under their own names, and the buffers `cache.LAYER.keys` and `cache.LAYER.values`.

    The position is an input and not a counter, so a caller can go back to any prefix without touching the cache.
    """

    def __init__(self, model: transformers.PreTrainedModel, cache_length: int, narrow_cache: bool = False) -> None:
        """With `narrow_cache`, a cache that would be wider than 16 bits is bf16."""
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        self._parameters.update(model._parameters)
        self._buffers.update(model._buffers)
        self._non_persistent_buffers_set.update(model._non_persistent_buffers_set)
        object.__setattr__(self, "__wrapped_model__", model)  # and not as a submodule
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._forward, self._cache_length = model.forward, cache_length
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._text_lengths: list[torch.Tensor] = []  # holds one during a call, for the rotary embeddings to read
        with _runnable(model):
            with traceable_rotary(model):
                layers = self._first_layers(model)
            self.cache = torch.nn.ModuleList(_LayerCache(layer, cache_length) for layer in layers)
            self._require_same_logits(model)
        dtype = torch.bfloat16 if narrow_cache and model.dtype.itemsize > 2 else None
        self.cache = torch.nn.ModuleList(_LayerCache(layer, cache_length, dtype) for layer in layers)

    def traceable(self) -> AbstractContextManager[None]:
        """Calls, and so traces, must be made within this."""
        return traceable_rotary(self, lambda: self._text_lengths[-1])

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor, length: torch.Tensor | None = None) -> torch.Tensor:
        """`length` is that of the whole text, which by default ends with `input_ids`."""
        self._text_lengths.append(start + input_ids.shape[1] if length is None else length)
        try:
            return self._last_logits(input_ids, start)
        finally:
            self._text_lengths.pop()

    def _last_logits(self, input_ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        cache = transformers.Cache(layers=[layer.static(start) for layer in self.cache])
        # Without the mask and the positions, some models make their own, with a shape that depends on `start`.
        offered = {
            "attention_mask": input_ids.new_ones((1, self._cache_length), dtype=torch.bool),
            "position_ids": start + torch.arange(input_ids.shape[1], device=input_ids.device)[None],
            "logits_to_keep": 1,
        }
        options = {name: value for name, value in offered.items() if name in self._accepted}
        return self._forward(input_ids, **{self._cache_name: cache}, use_cache=True, **options).logits[0, -1].float()

    @torch.no_grad()
    def _require_same_logits(self, model: transformers.PreTrainedModel) -> None:
        """Some models take the cache's capacity for the text's length, as GPT-Neo's local attention does."""
        tokens = torch.arange(min(_TRIAL_TOKENS, self._cache_length), device=model.device)[None]
        with traceable_rotary(model):  # which leaves the model's own frequencies as they are
            expected = model(tokens, use_cache=False).logits[0, -1].float()
        with self.traceable():
            for chunk in tokens.split(_TRIAL_TOKENS - 1, 1):
                logits = self(chunk, chunk[0, 0], tokens[0, -1] + 1)  # each token is its own position
        if (logits - expected).std() > 3 * torch.finfo(model.dtype).eps ** 0.5 * expected.std():
            raise CompileError(
                f"{type(model).__name__} gives other logits with transformers' static cache than without a cache, "
                "so its plan would generate wrong text: compile its forward with pc.compile, without a cache"
            )

    def _first_layers(self, model: transformers.PreTrainedModel) -> list[Any]:
        """The cache after one token. Its shapes cannot be told from a config in any general way."""
        with torch.no_grad():
            output = model(torch.zeros((1, 1), dtype=torch.int64, device=model.device), use_cache=True)
        layers = getattr(getattr(output, self._cache_name, None), "layers", [])
        others = {type(x).__name__ for x in layers if type(x) not in _PLAIN_LAYERS or x.keys is None}
        if others or not layers:
            found = f"has {', '.join(sorted(others))}" if others else "gives no such cache"
            raise CompileError(
                f"only a cache of keys and values is supported, and {type(model).__name__} {found}: "
                "use a decoder with attention in every layer, or compile its forward with pc.compile"
            )
        return layers


class _CastingLayer(cache_utils.StaticLayer):
    """The model does not see the type in which its keys and values are kept."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        all_keys, all_values = super().update(keys.to(self.dtype), values.to(self.dtype), *args, **kwargs)
        return all_keys.to(keys.dtype), all_values.to(values.dtype)


class _LayerCache(torch.nn.Module):
    def __init__(self, example: Any, length: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        for name in ("keys", "values"):
            batch, heads, _, depth = (tensor := getattr(example, name)).shape
            zeros = _untouched_zeros((batch, heads, length, depth), dtype or tensor.dtype).to(tensor.device)
            self.register_buffer(name, zeros, persistent=False)
        self._is_sliding = example.is_sliding

    def static(self, start: torch.Tensor) -> cache_utils.StaticLayer:
        layer = _CastingLayer(self.keys.shape[2])
        layer.keys, layer.values, layer.cumulative_length = self.keys, self.values, start.clone()
        layer.device, layer.dtype, layer.batch_size = self.keys.device, self.keys.dtype, 1
        layer.is_initialized, layer.is_sliding = True, self._is_sliding
        return layer


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """They take memory only where they are written. A whole cache can be larger than the host that compiles."""
    pages = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[: math.prod(shape)].view(shape)


@contextmanager
def _runnable(model: transformers.PreTrainedModel) -> Iterator[None]:
    with ExitStack() as stack:
        if any(x.is_meta for x in model.parameters()):
            stack.enter_context(experts_by(model, "eager"))  # which copies no expert
            stack.enter_context(trial_weights(model))
        yield


def tensor_parallel_splits(model: transformers.PreTrainedModel) -> dict[str, int]:
    """By name, the dimension along which the model's own plan splits a weight. Inference does the rest."""
    splits: dict[torch.Tensor, tuple[str, int]] = {}  # one for each tied weight
    for name, module in model.named_modules():
        style = _STYLE.search((model.tp_plan or {}).get(_in_any_layer(name), ""))
        if style and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            splits.setdefault(module.weight, (f"{name}.weight", _SPLITS[style[0]]))
    experts = (x for x, _ in model.named_parameters() if (model.ep_plan or {}).get(_in_any_layer(x)) == "grouped_gemm")
    return dict(splits.values()) | dict.fromkeys(experts, 0)


def _in_any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
