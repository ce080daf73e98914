"""Which sites are the same site of another layer or another microbatch, and so decide together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from placedc.ir.types import dtype_of
from placedc.search.sites import Site

# Up to here every site decides alone: a stack of single matmuls does best if its layers alternate.
FEW_SITES = 300


def group_repeats(sites: list[Site]) -> list[list[Site]]:
    """Sites are alike if they have the same choices, and the same ops lead up to them within their layers."""
    patterns = _layer_patterns({site.module for site in sites})
    layers: dict[Site, int | None] = {}
    numbers: dict[Site, int] = {}
    known: dict[object, int] = {}
    by_key: dict[Hashable, int] = {}
    groups: dict[int, list[Site]] = defaultdict(list)
    for site in sites:
        pattern, layer = patterns[site.module]
        if layer is None:  # as an optimizer's ops may be
            layer = min((number for x in site.operands if (number := layers[x]) is not None), default=None)
        layers[site] = layer
        dtype = None if site.value is None else dtype_of(site.value)
        options = (type(site.op), dtype, site.placement, site.shapes, site.menu, site.fixed)
        history = tuple(numbers[x] if layers[x] == layer else None for x in site.operands)
        storage = site.is_stored, site.is_constant, site.is_shared_out
        kind: object = (pattern, options, history, storage) if len(sites) > FEW_SITES else site
        numbers[site] = known.setdefault(kind, len(known))
        if site.key:
            numbers[site] = by_key.setdefault((site.key, site.placement), numbers[site])
        groups[numbers[site]].append(site)
    return list(groups.values())


def _layer_patterns(modules: Iterable[str]) -> dict[str, tuple[str, int | None]]:
    """Each path without its layer's number, and that number: its index in the longest list that it goes through."""
    paths = {module: module.split(".") for module in modules}
    indices = {module: [i for i, part in enumerate(path) if part.isdecimal()] for module, path in paths.items()}
    lists = defaultdict(set)
    for module, path in paths.items():
        for i in indices[module]:
            lists[tuple(path[:i])].add(path[i])
    patterns: dict[str, tuple[str, int | None]] = {module: (module, None) for module in paths}
    for module, path in paths.items():
        if indices[module]:
            _, i = max((len(lists[tuple(path[:i])]), i) for i in indices[module])
            patterns[module] = ".".join([*path[:i], "*", *path[i + 1 :]]), int(path[i])
    return patterns
