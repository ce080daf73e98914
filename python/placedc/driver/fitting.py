"""Holds a search to the memory limit. It goes by an estimate, and the plan's own footprint has the last word."""

from collections.abc import Callable

from placedc.compiled import Plan
from placedc.plan.footprint import footprints
from placedc.search.limit import TooLittleMemory

# After a plan that does not fit, the budget shrinks by this much more than the excess, so that few tries are needed.
CAUTION = 0.9


def fitting_plan(build: Callable[[int], Plan], limit: int) -> Plan:
    """`build` compiles a plan whose estimate is within a budget."""
    plan = _closest(build, limit)
    # The plan with the smallest estimate need not be the smallest, and a little more room can lead to a smaller one.
    while (peak := _peak(plan)) > limit:
        if _peak(plan := _closest(build, peak)) >= peak:
            raise TooLittleMemory(limit, peak)
    return plan


def _closest(build: Callable[[int], Plan], limit: int) -> Plan:
    """A plan within the limit, or else the one with the smallest estimate."""
    budget = limit
    while True:
        try:
            plan = build(budget)
        except TooLittleMemory as refusal:
            return build(refusal.least)
        if (peak := _peak(plan)) <= limit:
            return plan
        budget = max(int(budget * limit / peak * CAUTION), 1)


def _peak(plan: Plan) -> int:
    return max(used.total for used in footprints(plan.manifest).values())
