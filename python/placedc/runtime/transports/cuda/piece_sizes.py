"""How many bytes of each piece are moved, when that depends on the sizes of the call.

A graph holds the sizes of its copies. So each symbol's values are put in buckets that end at powers of two, and a piece
is moved at the most that it can be within the call's buckets. What lies past its live bytes is never used.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from placedc.plan.program import Piece, Program, Send
from placedc.sizes import Size, evaluate, parse_size, symbol, symbols_in, upper

Buckets = tuple[int, ...]  # for each symbol, the power of two at which its bucket ends


@dataclass(eq=False)
class PieceSize:
    most: int
    now: int


class PieceSizes:
    """It goes by the programs of all ranks, so that processes agree on the buckets."""

    def __init__(self, programs: Iterable[Program]) -> None:
        sends = (step for program in programs for step in program.steps if isinstance(step, Send))
        texts = {piece.extent for step in sends for piece in step.pieces if piece.extent}
        self._extents: dict[str, Size] = {text: parse_size(text) for text in texts}
        self._symbols = symbols_in(self._extents.values())
        self._sizes: dict[tuple[int, str], PieceSize] = {}
        self._limits: dict[Buckets, dict[str, int]] = {}
        self.vary, self.buckets = bool(texts), Buckets()

    def of(self, piece: Piece) -> PieceSize:
        return self._sizes.setdefault((piece.size, piece.extent), PieceSize(piece.size, piece.size))

    def resize(self, sizes: Mapping[str, int]) -> None:
        """A symbol that is left out, because its value comes from data, keeps its bounds."""
        known = [x for x in self._symbols if x.name in sizes]
        self.buckets = tuple(max(sizes[x.name] - 1, 0).bit_length() for x in known)
        if self.buckets not in self._limits:
            narrowed = {
                x.name: symbol(x.name, max(x.low, (1 << power) // 2), min(x.high, 1 << power))
                for x, power in zip(known, self.buckets, strict=True)
            }
            self._limits[self.buckets] = {text: upper(evaluate(x, narrowed)) for text, x in self._extents.items()}
        limits = self._limits[self.buckets]
        for (most, text), size in self._sizes.items():
            size.now = max(min(limits.get(text, most), most), 0)
