"""Picks the next token from logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from placedc.errors import InputError

_BLOCK = 512


@dataclass(frozen=True)
class Sampling:
    """Draws tokens at `temperature` from the `top_k` likeliest, and of those from the fewest that add up to `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be a number from 0, not {self.temperature!r}")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        require_count("top_k", self.top_k, least=1)
        require_count("the seed", self.seed, least=0)

    def pick(self, logits: np.ndarray, random: "np.random.Generator") -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise InputError(
                f"the model gave {logits[best]} for a logit of this text: "
                "check that its weights are finite, or compile it in fp32 if it overflows in 16 bits"
            )
        if not self.temperature:
            return best
        tokens = None  # all of them. A vocabulary is large, and one more pass over it takes as long as a GPU's layer.
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        limits = np.finfo(np.float32)
        with np.errstate(over="ignore"):
            weights = (logits if tokens is None else logits[tokens]) - logits[best]
            weights /= min(max(float(self.temperature), float(limits.tiny)), float(limits.max))
            np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, float(self.top_p))
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        drawn = _draw(weights, random.random())
        return drawn if tokens is None else int(tokens[drawn])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The positions of the fewest largest weights that add up to this share, and of those that tie with the last."""
    total = float(weights.sum())
    # All those below this add up to less than what is left out, so they need not be sorted.
    candidates = np.flatnonzero(weights >= min((1 - share) * total / len(weights), 1))
    falling = np.sort(weights[candidates])[::-1]
    last = np.searchsorted(falling.cumsum(dtype=np.float64)[:-1], share * total)
    return candidates[weights[candidates] >= falling[last]]


def _draw(weights: np.ndarray, fraction: float) -> int:
    """Where the running total passes this fraction of the whole. It finds the block first, as a scan is slow."""
    totals = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    block = int(np.searchsorted(totals, target := fraction * totals[-1], "right"))
    within = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=np.float64)
    left = min(target - (totals[block - 1] if block else 0), np.nextafter(within[-1], 0))  # the sums round differently
    return block * _BLOCK + int(np.searchsorted(within, left, "right"))


def require_count(name: str, value: object, least: int) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < least):
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


GREEDY = Sampling(temperature=0)
