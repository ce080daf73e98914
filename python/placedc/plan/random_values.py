"""Random weights. Each is a hash of the seed and of its position in the whole tensor, so it depends on no layout."""

import math

import numpy as np

_CHUNK = 1 << 15  # elements whose temporaries stay in the cache
_DIGITS = 23
# M. Giles, "Approximating the erfinv function": polynomials for the middle and for the tails, highest power first.
_MIDDLE = [2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3, -4.17768164e-3]
_MIDDLE += [0.246640727, 1.50140941]
_TAILS = [-2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3, 9.43887047e-3]
_TAILS += [1.00167406, 2.83297682]


def sample(distribution: str, seed: int, draw: int, positions: np.ndarray) -> np.ndarray:
    """Standard normal values, or uniform ones strictly between 0 and 1."""
    (key,) = np.random.SeedSequence([draw, seed]).generate_state(1, np.uint64)
    flat, values = positions.reshape(-1).view(np.uint64), np.empty(positions.size, np.float32)
    for start in range(0, flat.size, _CHUNK):
        bits = _splitmix64(key, flat[start : start + _CHUNK])
        chunk = _unit(bits >> 32)
        if distribution == "normal":  # the Box-Muller transform
            chunk = np.sqrt(-2 * np.log(chunk)) * np.cos(_unit(bits) * math.tau)
        values[start : start + _CHUNK] = chunk
    return values.reshape(positions.shape)


def erfinv(x: np.ndarray) -> np.ndarray:
    """To the precision of f32."""
    w = -np.log((1 - x) * (1 + x))
    factor = np.where(w < 5, np.polyval(_MIDDLE, w - 2.5), np.polyval(_TAILS, np.sqrt(w) - 3))
    return np.where(abs(x) == 1, np.inf, factor) * x


def _splitmix64(key: np.uint64, counters: np.ndarray) -> np.ndarray:
    bits = counters * 0x9E3779B97F4A7C15 + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= factor
    return bits ^ bits >> 31


def _unit(bits: np.ndarray) -> np.ndarray:
    return ((bits.astype(np.int32) & (2**_DIGITS - 1)).astype(np.float32) + 0.5) * 2.0**-_DIGITS
