"""The route between every pair of layouts, followed in NumPy: the values that arrive, and the elements that move."""

import itertools
import math

import numpy as np
import pytest

from placed_models import held_positions, joined, layouts_on, lopsided_shards, plain_sbps
from placedc import dtypes
from placedc.layout import Broadcast, Layout, Partial, Split, as_sbp, broadcast, placement, sbp_text
from placedc.layout.routes import moved_elements, route
from placedc.layout.shards import COMBINE, join_shards, take_shard
from placedc.passes.local.lower_boxing import MAX_STEPS
from placedc.sizes import estimate, evaluate, symbol

MESHES = [(1,), (2,), (3,), (2, 2), (3, 2)]
PARTIALS = [Partial(combiner) for combiner in ("sum", "max", "min")]


def mesh_from(first, mesh, device="cpu"):
    return placement(device, first + np.arange(math.prod(mesh)).reshape(mesh))


def in_call(shape, call):
    return tuple(evaluate(size, call) for size in shape)


def follow(transfer, shards, call):
    """The target's shards, and the number of elements that changed worker."""
    source, arrived, moved = transfer.source, {}, 0
    shards = {rank: x.reshape(in_call(source.local_shape(transfer.shape, rank), call)) for rank, x in shards.items()}

    def piece_of(owner, box):
        return shards[owner.rank][np.ix_(*(range(*in_call((part.start, part.stop), call)) for part in box))]

    for worker, (grid, cells) in transfer.assemblies.items():
        sizes = [in_call(line, call) for line in grid]
        arrived[worker.rank] = shard = np.full(list(map(sum, sizes)), np.nan)
        spans = ([slice(*span) for span in itertools.pairwise(itertools.accumulate(line, initial=0))] for line in sizes)
        for region, cell in zip(itertools.product(*spans), cells, strict=True):
            pieces = [piece_of(*piece) for piece in cell]
            moved += sum(piece.size for piece, (owner, _) in zip(pieces, cell, strict=True) if owner != worker)
            combine = COMBINE[source.combiner or "sum"].reduce
            shard[region] = combine(pieces) if pieces else dtypes.identity(transfer.target.combiner, shard.dtype)
    return arrived, moved


def check_routes(shape, sources, targets, **call):
    rng, sizes = np.random.default_rng(0), in_call(shape, call)
    whole = rng.permutation(math.prod(sizes)).reshape(sizes) - 10.0
    for source in sources:
        start = lopsided_shards(whole, source.at(call), rng)
        for target in targets:
            shards, total = start, 0
            for step, transfer in enumerate(route(shape, source, target)):
                shards, moved = follow(transfer, shards, call)
                assert step < MAX_STEPS or not moved
                total += moved
            shards = {rank: x.reshape(in_call(target.local_shape(shape, rank), call)) for rank, x in shards.items()}
            assert (joined(shards, target.at(call), sizes) == whole).all(), f"{source} to {target}"
            if sizes == tuple(map(estimate, shape)):
                assert total == moved_elements(shape, source, target), f"{source} to {target}"


@pytest.mark.parametrize("first", [0, 1, 6], ids=["overlapping", "shifted", "disjoint"])
@pytest.mark.parametrize("source", MESHES, ids=str)
def test_every_pair_of_layouts(source, first):
    shape, sbps = (7, 5), plain_sbps(2)
    targets = [layout for mesh in MESHES for layout in layouts_on(mesh_from(first, mesh), shape, sbps)]
    check_routes(shape, layouts_on(mesh_from(0, source), shape, sbps), targets)


@pytest.mark.parametrize(
    "meshes", [[(4,), (4,)], [(2,), (3,)], [(1,), (2,)], [(2, 2), (2, 2)], [(3,), (3, 2)]], ids=str
)
def test_layouts_of_sizes_that_vary(meshes):
    batch, length = symbol("batch", 0, 7), symbol("length", 1, 5)
    shape, sbps = (batch * length, length + 1), [*plain_sbps(2), Split(0, unit=length), Split(0, outer=batch)]
    sources, targets = (layouts_on(mesh_from(0, mesh), shape, sbps) for mesh in meshes)
    assert all(as_sbp(sbp_text(layout.sbp)) == layout.sbp for layout in sources)
    for call in [(7, 5), (1, 1), (3, 2), (0, 3)]:
        check_routes(shape, sources[::5] if len(sources) > 9 else sources, targets, batch=call[0], length=call[1])


def test_a_collective_moves_no_more_for_sizes_that_vary():
    shape, mesh = (symbol("rows", 1, 12), 8), mesh_from(0, (4,))
    for pair in itertools.permutations(layouts_on(mesh, shape, plain_sbps(2)), 2):
        assert moved_elements(shape, *pair) == moved_elements((12, 8), *pair), pair


@pytest.mark.parametrize(
    ("shape", "sbps"),
    [
        ((24,), [broadcast, Partial(), Split(0), Split(0, 2), Split(0, 3, 2), Split(0, 1, 4), Split(0, 6)]),
        ((5,), [broadcast, Split(0), *PARTIALS]),
        ((1, 2), plain_sbps(2)),
        ((0, 3), [Partial(), Split(0), Split(1)]),
        ((), [broadcast, *PARTIALS]),
    ],
    ids=["outer and unit", "max and min", "empty shards", "no elements", "scalar"],
)
def test_unusual_layouts_on_ranks_in_any_order(shape, sbps):
    layouts = [layout for mesh in ("cpu:2,0,1", "cpu:3,1/0,2") for layout in layouts_on(mesh, shape, sbps)]
    check_routes(shape, layouts, layouts)


def expected_elements(shape, source, target):
    """The table of collectives, for two lines of ranks that are the same or disjoint."""
    size, p, q = math.prod(shape), len(source.placement.ranks), len(target.placement.ranks)
    (old,), (new,) = source.sbp, target.sbp
    # An all-to-all moves size (p - 1) / p where p divides the sizes: all but what a rank holds before and after.
    shapes = ((source.local_shape(shape, r), target.local_shape(shape, r)) for r in source.placement.ranks)
    kept = sum(math.prod(map(min, *pair)) for pair in shapes) if source.placement == target.placement else 0
    same, disjoint = {
        (Split, Split): (size - kept, size),
        (Split, Broadcast): (size * (p - 1), q * size),
        (Partial, Split): (size * (p - 1), p * size),
        (Partial, Broadcast): (2 * size * (p - 1), (p + q - 1) * size),
        (Broadcast, Split): (0, size),
        (Broadcast, Broadcast): (0, q * size),
    }[type(old), type(new)]
    return same if source.placement == target.placement else disjoint


@pytest.mark.parametrize("shape", [(7, 5), (2, 3), (12, 12)])
@pytest.mark.parametrize("p", [1, 2, 3, 4])
def test_lines_of_ranks_move_what_the_table_says(shape, p):
    others = [mesh_from(0, (p,)), mesh_from(0, (p,), "cuda"), *(mesh_from(4, (q,)) for q in (1, 2, 3))]
    for source in layouts_on(others[0], shape, plain_sbps(2, PARTIALS)):
        for target in (layout for mesh in others for layout in layouts_on(mesh, shape, plain_sbps(2, ()))):
            assert moved_elements(shape, source, target) == expected_elements(shape, source, target), (source, target)


@pytest.mark.parametrize("mesh", [(2, 2), (3, 2)])
def test_a_mesh_moves_what_the_table_says_of_the_axis_that_changes(mesh):
    shape = (7, 5, 3)
    for axis, other in itertools.product((0, 1), (broadcast, Split(2))):
        line, copies = mesh_from(0, (mesh[axis],)), mesh[1 - axis] if other == broadcast else 1
        for old, new in itertools.product(plain_sbps(2), plain_sbps(2, ())):
            source, target = (Layout(mesh_from(0, mesh), (other, other)).with_axis(axis, sbp) for sbp in (old, new))
            expected = copies * expected_elements(shape, Layout(line, (old,)), Layout(line, (new,)))
            assert moved_elements(shape, source, target) == expected, (source, target)


@pytest.mark.parametrize("first", [0, 1, 6])
def test_without_partials_each_missing_element_moves_once(first):
    shape, sbps = (7, 5), plain_sbps(2, ())
    sources, targets = ([x for mesh in MESHES for x in layouts_on(mesh_from(n, mesh), shape, sbps)] for n in (0, first))
    numbers = np.arange(math.prod(shape)).reshape(shape)
    held = {
        layout: {rank: set(numbers[held_positions(layout, shape, rank)].flat) for rank in layout.placement.ranks}
        for layout in (*sources, *targets)
    }
    for source, target in itertools.product(sources, targets):
        missing = sum(len(needed - held[source].get(rank, set())) for rank, needed in held[target].items())
        assert moved_elements(shape, source, target) == missing, (source, target)


def test_the_outer_axis_splits_first():
    layout = Layout.of("cpu:0,1/2,3", "S(0),S(0)", (6,))
    assert [take_shard(np.arange(6), layout, rank).tolist() for rank in range(4)] == [[0, 1], [2], [3, 4], [5]]


def test_cutting_and_joining_arrays():
    rng, whole = np.random.default_rng(0), np.arange(-30.0, 30.0).reshape(12, 5)
    for layout in layouts_on("cpu:5,1/0,2/3,4", whole.shape, [*plain_sbps(2, PARTIALS), Split(0, 2, 2), Split(0, 3)]):
        cut = {rank: take_shard(whole, layout, rank) for rank in layout.placement.ranks}
        assert (joined(cut, layout, whole.shape) == whole).all()
        assert (join_shards(lopsided_shards(whole, layout, rng), layout, whole.shape) == whole).all()
