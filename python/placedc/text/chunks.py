"""Covers a prompt with chunks of the sizes that a plan has entries for."""

from collections.abc import Collection

# A call streams all the weights whatever its size, which takes about as long as the arithmetic of this many tokens.
CALL_COST = 24


def cover(start: int, stop: int, sizes: Collection[int]) -> list[range]:
    """The quickest calls that fill the cache from `start` to `stop`, in order. `sizes` must include 1.

    Nothing is padded. Where no size fits what is left, a chunk reaches back and computes some positions again.
    """
    best = {start: (0, 0)}  # for each end, the cost of getting at least there, and the size of the last chunk
    for end in range(start + 1, stop + 1):
        best[end] = min((best[max(end - size, start)][0] + CALL_COST + size, size) for size in sizes if size <= stop)
    chunks = []
    while stop > start:
        size = best[stop][1]
        stop = max(stop - size, 0)
        chunks.append(range(stop, stop + size))
    return chunks[::-1]
