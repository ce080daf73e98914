"""Picks one option for each decision, by linear programming.

There is a variable for each option, and for each use of a value one for each pair of a layout that the value may have
and one that the user may need. The pairs of a use sum to the options at both of its ends. Where a value has several
users, a pair is paid for once, by a variable that is no less than any user's.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

# Small programmes are solved exactly. For larger ones, the last percent is not worth the branching.
EXACT_VARIABLES, GAP = 5000, 1e-2
_WHOLE = 1e-6


class Price(NamedTuple):
    seconds: float
    bytes: int


class Lives(NamedTuple):
    """When and where the copies of something take memory."""

    pools: tuple[int, ...]  # sets of workers that hold alike
    spans: np.ndarray  # the first and the last step of each copy


class Decision(NamedTuple):
    prices: Sequence[Price]  # of each option; the seconds are those of all copies together
    lives: Lives


class Flow(NamedTuple):
    """A value on its way from the decision that makes it to those that use it."""

    maker: int
    made: Sequence[Hashable]  # by option of the maker
    uses: Sequence[tuple[int, Sequence[Hashable]]]  # a decision, and what each of its options needs
    prices: Mapping[tuple[Hashable, Hashable], Price]  # by what is made and what is needed
    lives: Callable[[Hashable], Lives]  # by what is needed


class Solution(NamedTuple):
    options: list[int]
    seconds: float
    peak: int


class Programme:
    def __init__(self, decisions: Sequence[Decision], flows: Sequence[Flow]) -> None:
        self._prices: list[Price] = []
        self._holders: dict[int, tuple[Lives, list[int]]] = {}
        self._entries: list[tuple[int, int, float]] = []
        self._bounds: list[tuple[float, float]] = []
        self._options = [[self._variable(price, x.lives) for price in x.prices] for x in decisions]
        for variables in self._options:
            self._constrain(variables, [], 1, 1)
        self._flows = [(flow, self._add_flow(flow)) for flow in flows if any(map(any, flow.prices.values()))]
        self._seconds, self._bytes = np.array(self._prices, float).T
        self._steps = 2 + max(int(lives.spans.max()) for lives, _ in self._holders.values())
        self._watched: list[np.ndarray] = []

    def fastest(self, limit: float | None) -> Solution | None:
        """None if nothing fits."""
        cost = self._seconds * 1e6 / max(self._seconds.max(), 1e-12)
        while (options := self._solve(np.append(cost, 0), limit or 1, 1)) is not None:
            solution, row = self._evaluate(options)
            if limit is None or solution.peak <= limit:
                return solution
            if not self._watch(row):  # over the limit by less than the solver's tolerance
                return self.fastest(limit * (1 - 1e-5))
        return None

    def smallest(self) -> Solution:
        first, row = self._evaluate([0] * len(self._options))
        self._watch(row)
        while True:
            options = self._solve(np.append(np.zeros_like(self._seconds), 1e6), first.peak or 1, np.inf)
            assert options is not None
            solution, row = self._evaluate(options)
            if not self._watch(row):
                return solution

    def _variable(self, price: Price, lives: Lives | None = None) -> int:
        self._prices.append(price)
        if lives:
            self._holders.setdefault(id(lives), (lives, []))[1].append(len(self._prices) - 1)
        return len(self._prices) - 1

    def _constrain(self, added: Sequence[int], subtracted: Sequence[int], least: float, most: float) -> None:
        row = len(self._bounds)
        self._entries += [*((row, x, 1.0) for x in added), *((row, x, -1.0) for x in subtracted)]
        self._bounds.append((least, most))

    def _add_flow(self, flow: Flow) -> dict[tuple[Hashable, Hashable], int]:
        """Gives the variables that pay for its boxings."""
        made = _grouped(flow.made, self._options[flow.maker])
        uses = [_grouped(needs, self._options[user]) for user, needs in flow.uses]
        lives = {target: flow.lives(target) for needed in uses for target in needed}
        paying: dict[tuple[Hashable, Hashable], int] = {}
        for needed in uses:
            pairs = {}
            for pair in ((source, target) for source in made for target in needed):
                price = flow.prices[pair]
                if any(price) and pair not in paying:
                    paying[pair] = self._variable(price, lives[pair[1]])
                    if sum(pair[1] in other for other in uses) == 1:
                        pairs[pair] = paying[pair]
                        continue
                pairs[pair] = self._variable(Price(0, 0))
                if any(price):
                    self._constrain([paying[pair]], [pairs[pair]], 0, np.inf)
            for source, options in made.items():
                self._constrain([pairs[source, target] for target in needed], options, 0, 0)
            for target, options in needed.items():
                self._constrain([pairs[source, target] for source in made], options, 0, 0)
        return paying

    def _solve(self, cost: np.ndarray, unit: float, most: float) -> list[int] | None:
        """The last variable is the peak memory, in `unit`s. Only decisions that come out mixed are made integer."""
        rows, columns, values = zip(*self._entries, strict=True)
        matrix = sparse.csr_array((values, (rows, columns)), (len(self._bounds), len(cost)))
        constraints = [optimize.LinearConstraint(matrix, *np.array(self._bounds).T)]
        if self._watched:
            memory = np.array([np.append(row / unit, -1) for row in self._watched])
            constraints.append(optimize.LinearConstraint(memory * 1e3, -np.inf, 0))
        bounds = optimize.Bounds(0, np.append(np.ones(len(cost) - 1), most))
        settings = {"mip_rel_gap": 0 if len(cost) <= EXACT_VARIABLES else GAP}
        is_integer = np.zeros(len(cost))
        while True:
            result = optimize.milp(
                cost, constraints=constraints, bounds=bounds, integrality=is_integer, options=settings
            )
            if result.x is None:
                return None
            mixed = [x for x in self._options if result.x[x].max() < 1 - _WHOLE and not is_integer[x[0]]]
            if not mixed:
                return [int(result.x[variables].argmax()) for variables in self._options]
            # If the mixture has only moved elsewhere, it would go on doing so.
            for variables in self._options if is_integer.any() else mixed:
                is_integer[variables] = 1

    def _evaluate(self, options: list[int]) -> tuple[Solution, np.ndarray]:
        """Also gives the bytes that each variable would hold at the solution's peak."""
        taken = np.zeros(len(self._prices))
        taken[[variables[option] for variables, option in zip(self._options, options, strict=True)]] = 1
        for flow, paying in self._flows:
            pairs = ((flow.made[options[flow.maker]], needs[options[user]]) for user, needs in flow.uses)
            taken[[paying[pair] for pair in pairs if pair in paying]] = 1
        changes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(self._steps))
        for lives, variables in self._holders.values():
            size = taken[variables] @ self._bytes[variables]
            for pool in lives.pools if size else ():
                np.add.at(changes[pool], lives.spans[:, 0], size)
                np.add.at(changes[pool], lives.spans[:, 1] + 1, -size)
        used = {pool: change.cumsum() for pool, change in changes.items()}
        peak, pool, step = max(((x.max(), pool, x.argmax()) for pool, x in used.items()), default=(0, 0, 0))
        row = np.zeros(len(self._prices))
        for lives, variables in self._holders.values():
            if pool in lives.pools:
                alive = (lives.spans[:, 0] <= step) & (step <= lives.spans[:, 1])
                row[variables] = self._bytes[variables] * alive.sum()
        return Solution(options, float(taken @ self._seconds), int(peak)), row

    def _watch(self, row: np.ndarray) -> bool:
        """Memory is constrained only at the steps where some solution had its peak. Says whether this one is new."""
        is_new = not any(np.array_equal(row, known) for known in self._watched)
        self._watched += [row] * is_new
        return is_new


def _grouped(keys: Sequence[Hashable], variables: Sequence[int]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for key, variable in zip(keys, variables, strict=True):
        groups[key].append(variable)
    return groups
