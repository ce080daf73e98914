"""Which of a runner's tensors go into a checkpoint, and how the processes of a job save and load it in step."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from placedc import dtypes
from placedc.arrays import without_loss
from placedc.errors import InputError, PlanError
from placedc.formatting import tensor_text
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan import learning_rates
from placedc.plan.checkpoint_file import VERSION, Folder, Index, on_first_rank, saved_weights, writers
from placedc.plan.lazy_array import LazyArray, read_whole
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.paths import PathLike
from placedc.plan.signature import LEARNING_RATES
from placedc.plan.storing import store
from placedc.plan.weights import model_tensor, read_shard
from placedc.runtime.state.weights import Shards, changed, keys_behind, tied
from placedc.runtime.world import World


class Checkpoint(NamedTuple):
    """What this process holds of one."""

    id: str
    states: dict[str, LazyArray]  # by key: verified, and to be read one at a time
    shards: dict[int, np.ndarray] | None  # of the weights that no call changes; None if they were not saved


def save_checkpoint(
    path: PathLike,
    manifest: Manifest,
    world: World,
    value: Callable[[str], LazyArray | GlobalTensor],
    read_rates: Callable[[], np.ndarray] | None,
    has_weights: bool,
) -> None:
    """`value` gives a weight or a state by its key, with at least the shards that this process writes."""
    is_first = world.holds(manifest.workers[0].rank)
    with ExitStack() as stack:

        def prepare() -> tuple[Folder, dict[str, PlacedTensor]]:
            if not isinstance(has_weights, int | np.bool_):
                raise InputError(f"`weights` must be True or False, not a {type(has_weights).__name__}")
            folder = Folder(path)
            if is_first:
                stack.enter_context(folder.writing())
            return folder, {**(saved_weights(manifest) if has_weights else {}), **manifest.states}

        folder, tensors = world.together("saves", prepare, lambda found: f"{len(found[1])} tensors to {path}")
        aliases = {name: key for key in tensors for name in manifest.weights[key] if name != key}
        rates = learning_rates.by_parameter(manifest, read_rates()) if read_rates else {}
        tensors |= {name: PlacedTensor.of(name, (), dtypes.FLOAT64, on_first_rank(manifest)) for name in rates}
        identity = f"{world.first(secrets.randbits(63)):016x}"
        index = Index(VERSION, identity, list(tensors.values()), aliases, bool(has_weights))
        shards: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for key, tensor in tensors.items():
            found = rates[key] if key in rates else value(key)
            for rank in filter(world.holds, writers(tensor)):
                shard = found.to_local(rank) if isinstance(found, GlobalTensor) else read_shard(found, tensor, rank)
                shards[rank][key] = np.asarray(shard, order="C")
        world.together("writes its shards", lambda: folder.write_ranks(index, shards))
        world.together("commits the checkpoint", lambda: folder.commit(index) if is_first else None)


def read_checkpoint(path: PathLike, manifest: Manifest, world: World, current: Shards) -> Checkpoint:
    """This process's states, and what replaces these shards. The checkpoint's other tensors are ignored."""
    folder = Folder(path)
    with folder.reading() as index:
        saved = {tensor.name: tensor for tensor in index.tensors}
        saved |= {alias: saved[name] for alias, name in index.aliases.items() if name in saved}

        def read(wanted: PlacedTensor, name: str) -> LazyArray:
            if (found := saved[name]).shape != wanted.shape:
                has, needs = (tensor_text(tensor.shape, tensor.dtype_name) for tensor in (found, wanted))
                raise PlanError(f"the checkpoint {path} has {name} as {has}, and the plan needs {needs}")
            return folder.tensor(index, found)

        def names_of(key: str) -> list[str]:
            if not (names := [name for name in manifest.weights[key] or [key] if name in saved]):
                raise PlanError(f"the checkpoint {path} lacks {key}")
            return names

        def read_state(key: str, tensor: PlacedTensor) -> LazyArray:
            if key == LEARNING_RATES and learning_rates.are_by_parameter(manifest, saved):
                return learning_rates.by_group(manifest, lambda name: read_whole(folder.tensor(index, saved[name])))
            return read(tensor, names_of(key)[0])

        held = {key: x for key, x in manifest.states.items() if any(map(world.holds, x.layout.placement.ranks))}
        states = {key: read_state(key, tensor) for key, tensor in held.items()}
        for key, tensor in held.items():  # a trial, since to keep them all would double this process's memory
            own_shards(states[key], tensor, world)
        if not index.has_weights:
            return Checkpoint(index.id, states, None)
        fixed = {number for number in current if manifest.shards[number].tensor.name not in manifest.states}
        weights: dict[str, LazyArray] = {}
        for key in keys_behind(manifest, fixed):
            # Names that were not tied when they were saved are each read, so that a difference shows.
            distinct = {saved[name].name: name for name in names_of(key)}
            weights[key] = tied(
                {name: read(model_tensor(manifest, key), name) for name in distinct.values()}, PlanError
            )
        return Checkpoint(index.id, states, store(manifest, changed(weights, manifest, current), fixed, PlanError))


def own_shards(source: LazyArray, tensor: PlacedTensor, world: World) -> GlobalTensor:
    """The shards of a state that this process's ranks hold."""
    shards: dict[int, np.ndarray] = {}
    for ranks in tensor.layout.replicas(tensor.shape):
        if held := list(filter(world.holds, ranks)):
            shard = read_shard(source, tensor, held[0])
            if shard.dtype != tensor.dtype:
                shard = without_loss(shard, tensor.dtype, f"the saved {tensor.name}", PlanError)
            shards |= dict.fromkeys(held, shard)
    return GlobalTensor(shards, tensor.layout, tensor.shape, tensor.dtype)
