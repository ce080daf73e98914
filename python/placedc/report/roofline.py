"""How fast this machine can multiply and read, measured with a plan's own probes."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from placedc.arrays import reserve
from placedc.plan import probes

IN_CACHE = 128 * 1024  # for each thread
PAST_ANY_CACHE = 2**30
TRIES = 5


class Roofline(NamedTuple):
    """Of all the threads together, per second."""

    flops: float  # in f32
    cache_bytes: float
    memory_bytes: float


def measure_roofline(code: ctypes.CDLL, threads: int, working_set: int) -> Roofline:
    """`working_set` is in bytes: what memory delivers depends on how much of it the last cache holds."""
    share = max(min(working_set, PAST_ANY_CACHE) // threads, IN_CACHE) // probes.ROUND_BYTES
    cached = IN_CACHE // probes.ROUND_BYTES
    return Roofline(
        _rounds_per_second(code, probes.MULTIPLY, threads, cached, 5_000_000, 1) * probes.ROUND_FLOPS,
        _rounds_per_second(code, probes.READ, threads, cached, cached, 2000) * probes.ROUND_BYTES,
        _rounds_per_second(code, probes.READ, threads, share, share, max(1, 2**20 // share)) * probes.ROUND_BYTES,
    )


def _rounds_per_second(code: ctypes.CDLL, symbol: str, threads: int, size: int, rounds: int, passes: int) -> float:
    """The best of a few tries, in each of which every thread makes `passes` over a buffer of `size` rounds."""
    start = threading.Barrier(threads)

    def work(_: int) -> list[tuple[float, float]]:
        memory = reserve(size * probes.ROUND_BYTES).view(np.float32)
        memory[...] = 0  # untouched pages would all be one page
        table, spans = ctypes.c_void_p(memory.ctypes.data), []
        for _ in range(TRIES):
            start.wait()
            begun = time.perf_counter()
            code[symbol](ctypes.byref(table), ctypes.c_int64(passes), ctypes.c_int64(rounds))
            spans.append((begun, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:
        spans = np.array(list(pool.map(work, range(threads))))
    return threads * passes * rounds / (spans[..., 1].max(0) - spans[..., 0].min(0)).min()
