"""Solves a problem: at once if it is small or its meshes are lines, and else one mesh axis at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from placedc.plan.program import GEMM_WORKSPACE
from placedc.search.limit import TooLittleMemory
from placedc.search.problem import Option, Problem

# A programme has about the square of a group's options in variables for each of its operands.
JOINT_VARIABLES = 10_000
ROUNDS = 2
# What kernels need beside their operands: packed panels and tiles, or cuBLASLt's workspace.
SCRATCH = {"cpu": 1 << 20, "cuda": GEMM_WORKSPACE}


class Found(NamedTuple):
    options: list[Option]  # of each group
    seconds: float
    peak: int


def solve(problem: Problem, limit: int | None) -> Found:
    scratch = max(SCRATCH[site.placement.device] for site in problem.leaders)
    room = None if limit is None else max(limit - scratch, 1)
    orders, start = _orders(problem), problem.replicated()
    found = [result for order in orders if (result := _descend(problem, start, order, room))]
    if not found:
        assert limit and room
        smallest = _smallest(problem, start, orders[0])
        if (least := smallest.peak + scratch) > limit:
            raise TooLittleMemory(limit, least)
        found = [_descend(problem, smallest.options, orders[0], room, has_split=True) or smallest]
    return min(found, key=lambda result: result.seconds)


def _orders(problem: Problem) -> list[list[tuple[int, ...]]]:
    """The sequences in which to free the mesh axes."""
    meshes = [(len(site.menu), site.placement.mesh) for site in problem.leaders]
    axes = sorted({axis - len(mesh) for _, mesh in meshes for axis, ranks in enumerate(mesh) if ranks > 1})
    if len(axes) < 2 or sum(count ** (2 * len(mesh)) for count, mesh in meshes) <= JOINT_VARIABLES:
        return [[tuple(axes)]]
    return [[(axis,) for axis in reversed(axes)], [(axis,) for axis in axes]]


def _descend(
    problem: Problem, base: list[Option], order: Sequence[tuple[int, ...]], room: int | None, has_split: bool = False
) -> Found | None:
    meshes, best = {site.placement.mesh for site in problem.leaders}, None
    for turn, axes in enumerate([*order] * (ROUNDS if len(order) > 1 else 1)):
        # The axes that have not had a turn yet will divide what this one leaves.
        later = [] if has_split else [axis for (axis,) in order[turn + 1 :]]
        slack = max(math.prod(mesh[axis] for axis in later if -axis <= len(mesh)) for mesh in meshes)
        options = problem.options(base, axes)
        if (solution := problem.programme(options).fastest(room and room * slack)) is None:
            return best
        base = [each[number] for each, number in zip(options, solution.options, strict=True)]
        if best and solution.seconds >= best.seconds * (1 - 1e-3):
            break
        if not later:
            best = Found(base, solution.seconds, solution.peak)
    return best


def _smallest(problem: Problem, base: list[Option], order: Sequence[tuple[int, ...]]) -> Found:
    for axes in order:
        options = problem.options(base, axes)
        solution = problem.programme(options).smallest()
        base = [each[number] for each, number in zip(options, solution.options, strict=True)]
    return Found(base, solution.seconds, solution.peak)
