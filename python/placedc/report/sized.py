"""A manifest as it is for the calls that have given sizes."""

from collections.abc import Mapping
from numbers import Integral

from msgspec.structs import replace

from placedc.errors import InputError, suggestion
from placedc.formatting import tensor_text
from placedc.plan.manifest import Boxing, Entry, Manifest
from placedc.plan.program import CpuKernel, KernelCost
from placedc.sizes import estimate, evaluate, is_static, parse_size


def at_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> Manifest:
    """For reports: its inputs, outputs, boxings and kernel costs have these values for their symbols."""
    require_sizes(manifest, sizes)
    cpu = manifest.cpu and replace(manifest.cpu, kernels=[_kernel(x, sizes) for x in manifest.cpu.kernels])
    entries, boxings = [_entry(x, sizes) for x in manifest.entries], [_boxing(x, sizes) for x in manifest.boxings]
    return replace(manifest, cpu=cpu, entries=entries, boxings=boxings)


def require_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    symbols = [symbol for entry in manifest.entries for symbol in entry.symbols]
    names = list(dict.fromkeys(symbol.name for symbol in symbols))
    for name, value in sizes.items():
        if not (own := [symbol for symbol in symbols if symbol.name == name]):
            known = f"its sizes are {', '.join(names)}" if names else "its shapes are static"
            raise InputError(f"the plan has no size `{name}`: {known}.{suggestion(str(name), names)}")
        if not isinstance(value, Integral) or not any(x.low <= value <= x.high for x in own):
            raise InputError(f"`{name}` goes from {own[0].low} to {own[0].high}, and cannot be {value!r}")


def _entry(entry: Entry, sizes: Mapping[str, int]) -> Entry:
    arguments, results = ([(role, x.sized(sizes)) for role, x in ports] for ports in (entry.arguments, entry.results))
    return replace(entry, arguments=arguments, results=results)


def _boxing(boxing: Boxing, sizes: Mapping[str, int]) -> Boxing:
    if not boxing.extents:
        return boxing
    moved, *shape = (evaluate(parse_size(text), sizes) for text in boxing.extents)
    return replace(boxing, bytes=estimate(moved), tensor=tensor_text(shape, boxing.tensor.partition("[")[0]))


def _kernel(kernel: CpuKernel, sizes: Mapping[str, int]) -> CpuKernel:
    """A cost that depends on data stays that of the largest call, and keeps its extents."""
    values = [evaluate(parse_size(text), sizes) for text in kernel.cost.extents]
    return kernel._replace(cost=KernelCost(values[0], values[1:])) if values and is_static(*values) else kernel
