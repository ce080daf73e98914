"""Random layouts and indices, on which a GlobalTensor must do what NumPy does. In one process, and under MPI."""

import random

import numpy as np

import placedc as pc
from placedc.layout.shards import take_shard

MESHES = ["cpu:0", "cpu:2", "cpu:1,0", "cpu:2,3", "cpu:0,1,2", "cuda:3,1,0,2", "cpu:0,1/2,3", "cpu:3/1", "cpu:[[2,0]]"]
SHAPES = [(), (1,), (12,), (7, 3), (2, 12), (0, 4), (5, 1, 6), (12, 4, 2)]


def random_layout(chance, shape):
    where, partial = pc.placement(chance.choice(MESHES)), pc.Partial(chance.choice(["sum", "max", "min"]))
    factors = [(1, 1), (1, 1), (2, 1), (1, 2), (3, 2)]
    splits = [pc.split(dim, *chance.choice(factors)) for dim in range(len(shape))] * 3
    try:
        return pc.Layout.of(where, [chance.choice([pc.broadcast, partial, *splits]) for _ in where.mesh], shape)
    except pc.CompileError:
        return random_layout(chance, shape)


def random_tensor(chance, shape, comm):
    """With its value. Every term of a partial counts."""
    layout, numbers = random_layout(chance, shape), np.random.default_rng(chance.getrandbits(32))
    ranks = layout.placement.ranks
    terms = {term: numbers.integers(-99, 99, shape, np.int32) for term in sorted(set(map(layout.term, ranks)))}
    own = (rank for rank in ranks if comm is None or rank == comm.rank)
    shards = {rank: take_shard(np.asarray(terms[layout.term(rank)]), layout.combined(), rank) for rank in own}
    value = np.array(getattr(np, layout.combiner or "sum")(list(terms.values()), axis=0), np.int32)
    return pc.from_local(shards, layout.placement, layout.sbp, shape, "int32"), value


def random_index(chance, shape):
    items = []
    for size in shape:
        ends = [None, None, *range(-size - 1, size + 2)]
        cut = slice(chance.choice(ends), chance.choice(ends), chance.choice([None, None, 2, 5, -1, -3]))
        items.append(chance.choice([cut, cut, slice(None), chance.randrange(-size, size) if size else cut]))
    start = chance.randint(0, len(items))
    if chance.random() < 0.3:
        items[start : chance.randint(start, len(items))] = [...]
    if chance.random() < 0.3:
        items.insert(start, None)
    return items[0] if len(items) == 1 else tuple(items)


def check(tensor, expected, comm):
    """Each shard by itself, so that replicas must agree too."""
    here = {rank: tensor.to_local(rank) for rank in tensor.local_ranks}
    assert list(here) == [rank for rank in tensor.placement.ranks if comm is None or rank == comm.rank]
    shards = {rank: x for theirs in (comm.allgather(here) if comm else [here]) for rank, x in theirs.items()}
    whole = pc.from_local(shards, tensor.placement, tensor.sbp, tensor.shape).numpy()
    np.testing.assert_array_equal(whole, expected, strict=True)


def check_case(seed, comm=None):
    chance = random.Random(seed)
    tensor, whole = random_tensor(chance, chance.choice(SHAPES), comm)
    layout, index = random_layout(chance, whole.shape), random_index(chance, whole.shape)
    moved = tensor.to_global(layout.placement, layout.sbp)
    assert moved.layout == layout
    check(moved, whole, comm)
    check(tensor[index], whole[index], comm)

    sizes = [chance.choice([size, size, size, 1]) for size in np.shape(whole[index])]
    value, array = random_tensor(chance, tuple(sizes[chance.choice([0, 0, 1]) :]), comm)
    tensor[index], whole[index] = chance.choice([value, value, array]), array
    check(tensor, whole, comm)
