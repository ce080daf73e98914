"""What the generators need to know of a CPU. Tile sizes follow from its registers and caches."""

from dataclasses import dataclass
from pathlib import Path

from placedc.dtypes import DType
from placedc.errors import CompileError
from placedc.ir.dialect import cpu_has
from placedc.plan.cpu_features import FEATURES, host_architecture, host_features
from placedc.sizes import Size, ceil_div, divides

CACHE_LINE = 64
# Assumed for a CPU that is not this one. Blocks that are too small cost little; too large, a lot.
SMALL_L2 = 512 * 1024
# Rows of a tile are separate streams through the first-level cache, which has as few as 8 ways.
MAX_TILE_ROWS = 8


@dataclass(frozen=True)
class CpuTarget:
    architecture: str
    features: tuple[str, ...]
    l2_bytes: int = SMALL_L2

    @staticmethod
    def named(name: str) -> "CpuTarget":
        """`native`, or LLVM's name for a CPU, such as `x86-64-v3` or `neoverse-n1`."""
        if not isinstance(name, str):
            raise CompileError(f"`cpu` is one name, such as 'native' or 'x86-64-v3', not {name!r}")
        if name == "native":
            return CpuTarget(host_architecture(), host_features(), _host_l2_bytes())
        for architecture in sorted(FEATURES, key=lambda architecture: architecture != host_architecture()):
            triple = _triple(architecture)
            if cpu_has(triple, name, "64bit" if architecture == "x86_64" else "neon"):
                return CpuTarget(architecture, tuple(x for x in FEATURES[architecture] if cpu_has(triple, name, x)))
        raise CompileError(f"unknown cpu {name!r}: expected 'native' or an LLVM name such as 'x86-64-v3'")

    @property
    def triple(self) -> str:
        return _triple(self.architecture)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if {"avx512f", "neon"} & set(self.features) else 16

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two bf16 products to each f32 lane."""
        return {"avx512f", "avx512bf16"} <= set(self.features)

    def multiplies_in_pairs(self, depth: Size) -> bool:
        """Whether a row of this many bf16 is whole vectors for that instruction."""
        return self.multiplies_pairs and divides(self.vector_bytes // 2, depth)

    @property
    def vector_abi(self) -> str | None:
        """The letter of this CPU's functions in glibc's vector math library, if it has any."""
        letters = {"avx512f": "e", "avx2": "d", "avx": "c"}
        if self.architecture != "x86_64" or self.vector_bytes == 16:
            return None
        return next(letter for feature, letter in letters.items() if feature in self.features)

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def tile_rows(self, vectors: int) -> int:
        """As many rows of accumulators as leave room for a row of the right operand and one element of the left."""
        return min((self.registers - vectors - 1) // vectors, MAX_TILE_ROWS)

    def panel_width(self, columns: int, dtype: DType) -> int:
        """The width at which a matmul takes the fewest cycles, padding included."""

        def cycles(vectors: int) -> float:
            rows = self.tile_rows(vectors)
            panels = ceil_div(columns, vectors * self.lanes(dtype))
            # With few rows threads share only panels, and an odd one leaves half of them waiting.
            uneven = 0.25 * (panels % 2) if panels > 1 else 0
            # Multiplications set the pace; loads slow it a little, unless they outnumber them.
            return (panels + uneven) * (rows * vectors + 0.25 * (rows + vectors)) / rows

        return min(
            range(1, self.registers // 8 + 1), key=lambda vectors: (round(cycles(vectors), 6), -vectors)
        ) * self.lanes(dtype)


def _triple(architecture: str) -> str:
    return f"{architecture}-unknown-linux-gnu"


def _host_l2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else SMALL_L2
