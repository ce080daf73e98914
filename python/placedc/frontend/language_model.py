"""A causal language model from transformers, as a module whose buffers are its static cache."""

import inspect
import os
import re
from typing import Any

import torch
import transformers
from transformers import cache_utils

from placedc.errors import CompileError

# The dimension of a linear layer's weight that each style in a tensor-parallel plan splits.
_SPLITS = {"colwise": 0, "rowwise": 1, "embedding_rowwise": 0, "embedding_colwise": 1}
_STYLE = re.compile(r"(?:embedding_)?(?:col|row)wise")
# Layers that keep keys and values by position. One that sees a window gets a full cache, and its mask does the rest.
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def load_pretrained(name: str | os.PathLike[str], loader: Any, **options: Any) -> Any:
    """From the hub or a folder. No code that comes with the model is run."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(f"{loader.__name__} cannot load {os.fspath(name)}: {cause}") from error


class CachedDecoder(torch.nn.Module):
    """The model's own submodules under their own names, and the buffers `cache.LAYER.keys` and `cache.LAYER.values`.

    The position is an input and not a counter, so a caller can go back to any prefix without touching the cache.
    """

    def __init__(self, model: transformers.PreTrainedModel, cache_length: int) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        parameters = inspect.signature(model.forward).parameters
        self._forward, self._cache_length = model.forward, cache_length
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
        self.cache = torch.nn.ModuleList(_LayerCache(layer, cache_length) for layer in self._first_layers(model))

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        cache = transformers.Cache(layers=[layer.static(start) for layer in self.cache])
        return self._forward(input_ids, **{self._cache_name: cache}, **self._options).logits[0, -1].float()

    def _first_layers(self, model: transformers.PreTrainedModel) -> list[Any]:
        """The cache after one token. Its shapes cannot be told from a config in any general way."""
        with torch.no_grad():
            output = model(torch.zeros((1, 1), dtype=torch.int64, device=model.device), use_cache=True)
        layers = getattr(getattr(output, self._cache_name, None), "layers", [])
        others = {type(x).__name__ for x in layers if type(x) not in _PLAIN_LAYERS or x.keys is None}
        if others or not layers:
            found = f"has {', '.join(sorted(others))}" if others else "gives no such cache"
            raise CompileError(f"only a cache of keys and values is supported, and {type(model).__name__} {found}")
        return layers


class _LayerCache(torch.nn.Module):
    def __init__(self, example: Any, length: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            batch, heads, _, depth = (tensor := getattr(example, name)).shape
            self.register_buffer(name, tensor.new_zeros(batch, heads, length, depth), persistent=False)
        self._is_sliding = example.is_sliding

    def static(self, start: torch.Tensor) -> cache_utils.StaticLayer:
        layer = cache_utils.StaticLayer(self.keys.shape[2])
        layer.keys, layer.values, layer.cumulative_length = self.keys, self.values, start.clone()
        layer.device, layer.dtype, layer.batch_size = self.keys.device, self.keys.dtype, 1
        layer.is_initialized, layer.is_sliding = True, self._is_sliding
        return layer


def tensor_parallel_splits(model: transformers.PreTrainedModel) -> dict[str, int]:
    """By name, the dimension along which the model's own plan splits a weight. Inference does the rest."""
    splits: dict[torch.Tensor, tuple[str, int]] = {}  # one for each tied weight
    for name, module in model.named_modules():
        style = _STYLE.search((model.tp_plan or {}).get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), ""))
        if style and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            splits.setdefault(module.weight, (f"{name}.weight", _SPLITS[style[0]]))
    return dict(splits.values())
