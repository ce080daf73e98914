"""Choose the layouts that the cost model finds fastest within the memory limit, if the user asked for a search.

Before:  %v = parameter "v";  %w = parameter "w";  %h = matmul %x, %v;  %y = matmul %h, %w
After:   module attributes {placed.chosen_tensors = {v = "S(1)", w = "S(0)", x = "B"},
                            placed.chosen_ops = {matmul_0 = "B; S(1) -> S(1)", matmul_1 = "S(1); S(0) -> P(sum)"}}

A layout file has the same two tables, and takes the place of the search.
"""

from mlir import ir

from placedc.layout import sbp_text
from placedc.passes.options import Options
from placedc.passes.place.refine_splits import plausible_splits
from placedc.passes.shard.layout_overrides import Chosen, Names, set_chosen, signature_text
from placedc.search.sites import find_sites


def search_sbp(module: ir.Module, options: Options) -> None:
    if options.chosen:
        set_chosen(module, Chosen(*options.chosen))
    elif options.search:
        set_chosen(module, _search(module, options))


def _search(module: ir.Module, options: Options) -> Chosen:
    # SciPy takes a while to load, and most compiles can do without it.
    from placedc.search.descent import solve
    from placedc.search.problem import Problem

    problem = Problem(find_sites(module, plausible_splits(module)), options.hardware)
    names, chosen = Names(module), Chosen({}, {})
    for number, option in enumerate(solve(problem, options.budget or options.memory_limit).options):
        layouts = problem.layouts(number, option)
        for site in problem.groups[number] if option else ():
            if site.value in names.tensors:
                chosen.tensors[names.tensors[site.value]] = sbp_text(layouts[-1].sbp)
            elif site.op in names.ops:
                chosen.ops[names.ops[site.op]] = signature_text(layouts)
    return chosen
