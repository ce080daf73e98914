"""The search as a problem: the options of each group of sites, and their prices under the cost model."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from placedc.ir.downcast import downcast
from placedc.ir.factors import Signature, layouts_of
from placedc.ir.rules import before_broadcast
from placedc.ir.types import dtype_of
from placedc.layout import Layout, Split, broadcast
from placedc.plan.hardware import Hardware
from placedc.search.cost import boxing_seconds, largest_shard, op_seconds
from placedc.search.linear_program import Decision, Flow, Lives, Price, Programme
from placedc.search.repeats import group_repeats
from placedc.search.sites import COMBINED, Site, Use

Option = tuple[Signature, ...]  # one for each mesh axis; none for a fixed site

# Of equally fast layouts, the best holds the least, and in the fewest separate runs. A byte held counts as this much
# of a byte read.
TIE_BREAK = 1e-3

_boxing_seconds = functools.lru_cache(maxsize=1 << 16)(boxing_seconds)


class Problem:
    def __init__(self, sites: list[Site], hardware: Hardware) -> None:
        self.hardware, self.groups = hardware, group_repeats(sites)
        self.leaders = [group[0] for group in self.groups]
        self._number = {site: number for number, group in enumerate(self.groups) for site in group}
        self._end = len(sites)
        # Workers that belong to the same placements hold alike.
        placements = list(dict.fromkeys(site.placement for site in self.leaders))
        pools = sorted({tuple(x in p for p in placements) for placement in placements for x in placement.workers})
        self._pools = {p: tuple(n for n, pool in enumerate(pools) if pool[i]) for i, p in enumerate(placements)}
        self._lives = [self._held(group) for group in self.groups]
        self._flows = self._alike_flows(sites)
        self.layouts = functools.cache(self._layouts)

    def replicated(self) -> list[Option]:
        return [site.menu[:1] * len(site.placement.mesh) for site in self.leaders]

    def options(self, base: Sequence[Option], axes: Collection[int]) -> list[list[Option]]:
        """For each group, those that differ from `base` only on `axes`, which count from the last."""
        found = []
        for site, option in zip(self.leaders, base, strict=True):
            mesh = site.placement.mesh
            menus = (site.menu if i - len(mesh) in axes and mesh[i] > 1 else (x,) for i, x in enumerate(option))
            possible = [x for x in itertools.product(*menus) if x == option or _is_possible(site, x)]
            least = max(map(_split_axes, possible)) if site.is_shared_out else 0
            found.append([x for x in possible if _split_axes(x) >= least])
        return found

    def programme(self, options: Sequence[Sequence[Option]]) -> Programme:
        layouts = [[self.layouts(number, option) for option in each] for number, each in enumerate(options)]
        decisions = [
            Decision([self.price(number, x) for x in each], self._lives[number]) for number, each in enumerate(layouts)
        ]
        return Programme(decisions, [self._flow(makers, layouts) for makers in self._flows])

    def price(self, number: int, layouts: Sequence[Layout]) -> Price:
        site = self.leaders[number]
        if site.value is None:
            return Price(0, 0)
        shapes = [largest_shard(shape, layout) for shape, layout in zip(site.shapes, layouts, strict=True)]
        device, size = self.hardware.device(site.placement.device), math.prod(shapes[-1]) * _width(site)
        seconds = 0.0
        if site.op is not None and not site.is_constant:
            packs = site.placement.device == "cpu" and any(not x.is_constant for x in site.operands[-1:])
            seconds = op_seconds(site.op, shapes, device, packs=packs)
        scattered = sum(sbp.outer != 1 for sbp in layouts[-1].sbp if isinstance(sbp, Split))
        seconds += site.is_stored * TIE_BREAK * size * (1 + scattered / 4) / device.memory_bandwidth
        return Price(seconds * len(self.groups[number]), size * site.is_stored)

    def _layouts(self, number: int, option: Option) -> tuple[Layout, ...]:
        site = self.leaders[number]
        return site.fixed or tuple(layouts_of(site.placement, option))

    def _held(self, group: list[Site]) -> Lives:
        distinct = {site.key or site: site for site in group}.values()
        spans = [(0, self._end) if site.is_resident else (site.step, site.held_until) for site in distinct]
        return Lives(self._pools[group[0].placement], np.array(spans))

    def _kind(self, use: Use) -> Hashable:
        return self._number[use.user], use.position, tuple(tuple(op.dims) for op in use.broadcasts)

    def _alike_flows(self, sites: list[Site]) -> list[list[Site]]:
        alike = defaultdict(list)
        for site in sites:
            if site.uses:
                alike[self._number[site], frozenset(map(self._kind, site.uses))].append(site)
        return list(alike.values())

    def _flow(self, makers: list[Site], layouts: list[list[tuple[Layout, ...]]]) -> Flow:
        site, number = makers[0], self._number[makers[0]]
        uses = {self._kind(use): use for use in site.uses}
        made = [option[-1] for option in layouts[number]]
        needs = {kind: [needed(use, x) for x in layouts[self._number[use.user]]] for kind, use in uses.items()}
        # The programme gets layouts by number: hashing them would take longer than solving it.
        known = list(dict.fromkeys(itertools.chain(made, *needs.values())))
        numbers = {layout: position for position, layout in enumerate(known)}
        sources, *wanted = ([numbers[x] for x in each] for each in (made, *needs.values()))
        prices: dict[tuple[Hashable, Hashable], Price] = {}
        shape, width = site.shapes[-1], _width(site)
        for target in set().union(*wanted):
            size = math.prod(largest_shard(shape, known[target])) * width
            for source in set(sources):
                seconds = _boxing_seconds(shape, width, known[source], known[target], self.hardware)
                prices[source, target] = Price(seconds * len(makers), size if seconds else 0)
        steps = np.array([self._steps(maker, list(uses)) for maker in makers])

        def lives(target: Any) -> Lives:
            """A boxed copy is held from the first use that may need it to the last."""
            spans = steps[:, [target in options for options in wanted]]
            pools = self._pools[known[target].placement]
            return Lives(pools, np.stack([spans[..., 0].min(1), spans[..., 1].max(1)], 1))

        users = [self._number[use.user] for use in uses.values()]
        return Flow(number, sources, list(zip(users, wanted, strict=True)), prices, lives)

    def _steps(self, site: Site, kinds: list[Hashable]) -> list[tuple[int, int]]:
        """The first and the last step at which each kind of use reads the site's value."""
        steps: dict[Hashable, list[int]] = defaultdict(list)
        for use in site.uses:
            steps[self._kind(use)] += use.step, use.user.reads_until if use.position >= 0 else use.step
        return [(min(steps[kind]), max(steps[kind])) for kind in kinds]


def needed(use: Use, layouts: Sequence[Layout]) -> Layout:
    """What a use needs of its value, if its user has these layouts."""
    if use.position == COMBINED:
        return layouts[-1] if use.user.fixed else layouts[-1].combined()
    layout = layouts[use.position]
    for op in use.broadcasts:
        layout = Layout(layout.placement, tuple(before_broadcast(op, sbp) for sbp in layout.sbp))
    return layout


def _width(site: Site) -> int:
    return dtype_of(downcast(site.value, ir.Value)).itemsize


def _split_axes(option: Option) -> int:
    return sum(isinstance(signature.result, Split) for signature in option)


def _is_possible(site: Site, option: Option) -> bool:
    assert site.factors
    is_plain = sum(signature.result != broadcast or signature.factor is not None for signature in option) < 2
    return is_plain or site.factors.allows(site.placement, option, site.shapes)
