"""Which of a runner's tensors go into a checkpoint, and how the processes of a job save and load it in step."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from placedc import dtypes
from placedc.arrays import without_loss
from placedc.errors import InputError, PlanError
from placedc.formatting import tensor_text
from placedc.layout import Layout, placement
from placedc.layout.shards import take_shard
from placedc.plan import learning_rates
from placedc.plan.checkpoint_file import VERSION, Folder, Index, writers
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.paths import PathLike
from placedc.plan.signature import LEARNING_RATES
from placedc.runtime.world import World


class Checkpoint(NamedTuple):
    """Whole values: those that this process has a share of."""

    id: str
    states: dict[str, np.ndarray]  # by key
    weights: dict[str, np.ndarray] | None  # those that no call changes, by name; None if they were not saved


def save_checkpoint(
    path: PathLike, manifest: Manifest, world: World, whole_value: Callable[[str], np.ndarray], has_weights: bool
) -> None:
    """`whole_value` gathers a weight or a state by its key. A process keeps only its own shards of it."""
    is_first = world.holds(manifest.workers[0].rank)
    with ExitStack() as stack:

        def prepare() -> tuple[Folder, dict[str, PlacedTensor]]:
            if not isinstance(has_weights, int | np.bool_):
                raise InputError(f"`weights` must be True or False, not a {type(has_weights).__name__}")
            folder = Folder(path)
            if is_first:
                stack.enter_context(folder.writing())
            return folder, {**(_fixed_weights(manifest) if has_weights else {}), **manifest.states}

        folder, tensors = world.together("saves", prepare, lambda found: f"{len(found[1])} tensors to {path}")
        aliases = {name: key for key in tensors for name in manifest.weights[key] if name != key}
        rates = learning_rates.by_parameter(manifest, whole_value(LEARNING_RATES)) if LEARNING_RATES in tensors else {}
        tensors |= {name: PlacedTensor.of(name, (), dtypes.FLOAT64, _on_first_rank(manifest)) for name in rates}
        identity = f"{world.first(secrets.randbits(63)):016x}"
        index = Index(VERSION, identity, list(tensors.values()), aliases, bool(has_weights))
        shards: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for key, tensor in tensors.items():
            whole = rates[key] if key in rates else whole_value(key)
            for rank in filter(world.holds, writers(tensor)):
                shards[rank][key] = np.array(take_shard(whole, tensor.layout, rank), order="C")
        world.together("writes its shards", lambda: folder.write_ranks(index, shards))
        world.together("commits the checkpoint", lambda: folder.commit(index) if is_first else None)


def read_checkpoint(path: PathLike, manifest: Manifest, keys: Collection[str]) -> Checkpoint:
    """The values for these keys, which must all be there. The checkpoint's other tensors are ignored."""
    folder = Folder(path)
    with folder.reading() as index:
        saved = {tensor.name: tensor for tensor in index.tensors}
        saved |= {alias: saved[name] for alias, name in index.aliases.items() if name in saved}

        def read(wanted: PlacedTensor, name: str) -> np.ndarray:
            if (found := saved[name]).shape != wanted.shape:
                has, needs = (tensor_text(tensor.shape, tensor.dtype_name) for tensor in (found, wanted))
                raise PlanError(f"the checkpoint {path} has {name} as {has}, and the plan needs {needs}")
            return folder.read_tensor(index, found)

        def names_of(key: str) -> list[str]:
            if not (names := [name for name in manifest.weights[key] or [key] if name in saved]):
                raise PlanError(f"the checkpoint {path} lacks {key}")
            return names

        def read_state(key: str, tensor: PlacedTensor) -> np.ndarray:
            if key == LEARNING_RATES and learning_rates.are_by_parameter(manifest, saved):
                return learning_rates.by_group(manifest, lambda name: folder.read_tensor(index, saved[name]))
            return without_loss(read(tensor, names_of(key)[0]), tensor.dtype, f"the saved {key}", PlanError)

        states = {key: read_state(key, tensor) for key, tensor in manifest.states.items() if key in keys}
        if not index.has_weights:
            return Checkpoint(index.id, states, None)
        weights: dict[str, np.ndarray] = {}
        for key, tensor in _fixed_weights(manifest).items():
            # Names that were not tied when they were saved are each read, so that a difference shows.
            distinct = {saved[name].name: name for name in names_of(key)} if key in keys else {}
            weights |= {name: read(tensor, name) for name in distinct.values()}
        return Checkpoint(index.id, states, weights)


def _fixed_weights(manifest: Manifest) -> dict[str, PlacedTensor]:
    """As a checkpoint has them: in the model's dtypes, and laid out on ranks that run."""
    ranks = {worker.rank for worker in manifest.workers}
    tensors = {}
    for key, tensor in manifest.fixed_weights.items():
        dtype = dtypes.named(manifest.encodings[key].dtype_name) if key in manifest.encodings else tensor.dtype
        layout = tensor.layout if ranks.issuperset(tensor.layout.placement.ranks) else _on_first_rank(manifest)
        if key in manifest.encodings and manifest.encodings[key].format:  # its splits count words
            layout = Layout.replicated(layout.placement)
        tensors[key] = PlacedTensor.of(key, manifest.model_shape(key), dtype, layout)
    return tensors


def _on_first_rank(manifest: Manifest) -> Layout:
    return Layout.replicated(placement(manifest.worker_names[0]))
