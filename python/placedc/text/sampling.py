"""Picks the next token from logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from placedc.errors import InputError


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
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            weights[weights < falling[np.searchsorted(totals, self.top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], "right")])


def require_count(name: str, value: object, least: int) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < least):
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


GREEDY = Sampling(temperature=0)
