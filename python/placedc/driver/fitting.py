"""Holds a search to the memory limit. It goes by an estimate, and the plan's own footprint has the last word."""

from collections.abc import Callable

from placedc.plan.footprint import footprints
from placedc.plan.plan import Plan
from placedc.search.limit import TooLittleMemory

# After a plan that does not fit, the budget shrinks by this much more than the excess, so that few tries are needed.
CAUTION = 0.9


def fitting_plan(build: Callable[[int], Plan], limit: int) -> Plan:
    """`build` compiles a plan whose estimate is within a budget."""
    budget, is_smallest = limit, False
    while True:
        try:
            plan = build(budget)
        except TooLittleMemory as refusal:
            plan, is_smallest = build(refusal.least), True
        peak = max(used.total for used in footprints(plan.manifest).values())
        if peak <= limit:
            return plan
        if is_smallest:
            raise TooLittleMemory(limit, peak)
        budget = max(int(budget * limit / peak * CAUTION), 1)
