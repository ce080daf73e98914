"""Which of a runner's tensors go into a checkpoint, and how the processes of a job save and load it in step."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from placedc import dtypes
from placedc.errors import InputError, PlanError
from placedc.formatting import tensor_text
from placedc.layout import Layout, placement
from placedc.layout.shards import take_shard
from placedc.plan.file import PathLike
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.runtime import checkpoint_file as files
from placedc.runtime.global_tensor import without_loss
from placedc.runtime.world import World


class Checkpoint(NamedTuple):
    """Whole values: those that this process has a share of."""

    id: str
    states: dict[str, np.ndarray]  # by key
    weights: dict[str, np.ndarray] | None  # those that no call changes, by name; None if they were not saved


def save_checkpoint(
    folder: PathLike,
    manifest: Manifest,
    world: World,
    whole_value: Callable[[str], np.ndarray],
    has_weights: bool,
) -> None:
    """`whole_value` gathers a weight or a state by its key. A process keeps only its own shards of it."""
    tensors = {**(_fixed_weights(manifest) if has_weights else {}), **manifest.states}
    aliases = {name: key for key in tensors for name in manifest.weights[key] if name != key}
    is_first = world.holds(manifest.workers[0].rank)
    with ExitStack() as stack:

        def prepare() -> Path:
            path = _path(folder)
            if is_first:
                with files.reported("write", path):
                    path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(files.locked(path, exclusive=True))
                stack.callback(files.remove_unnamed, path)
            return path

        def write_ranks() -> None:
            with files.reported("write", path):
                for rank, held in shards.items():
                    files.write_rank(path, index, rank, held)

        def commit() -> None:
            if is_first:
                with files.reported("write", path):
                    files.commit(path, index)

        path = world.together(f"saves {len(tensors)} tensors to {folder}", prepare)
        identity = f"{world.first(secrets.randbits(63)):016x}"
        index = files.Index(files.VERSION, identity, list(tensors.values()), aliases, has_weights)
        shards: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for key, tensor in tensors.items():
            whole = whole_value(key)
            for rank in filter(world.holds, files.writers(tensor)):
                shards[rank][key] = np.array(take_shard(whole, tensor.layout, rank), order="C")
        world.together("writes its shards", write_ranks)
        world.together("commits the checkpoint", commit)


def read_checkpoint(folder: PathLike, manifest: Manifest, keys: Collection[str]) -> Checkpoint:
    """The values for these keys, which must all be there. The checkpoint's other tensors are ignored."""
    path = _path(folder)
    with files.reported("read", path), files.locked(path, exclusive=False):
        index = files.read_index(path)
        saved = {tensor.name: tensor for tensor in index.tensors}
        saved |= {alias: saved[name] for alias, name in index.aliases.items() if name in saved}

        def read(wanted: PlacedTensor, name: str) -> np.ndarray:
            if (found := saved[name]).shape != wanted.shape:
                has, needs = (tensor_text(tensor.shape, tensor.dtype_name) for tensor in (found, wanted))
                raise PlanError(f"the checkpoint {path} has {name} as {has}, and the plan needs {needs}")
            return files.read_tensor(path, index, found)

        def names_of(key: str) -> list[str]:
            if not (names := [name for name in manifest.weights[key] or [key] if name in saved]):
                raise PlanError(f"the checkpoint {path} lacks {key}")
            return names

        states = {
            key: without_loss(read(tensor, names_of(key)[0]), tensor.dtype, f"the saved {key}", PlanError)
            for key, tensor in manifest.states.items()
            if key in keys
        }
        fixed = {key: tensor for key, tensor in _fixed_weights(manifest).items() if key in keys}
        if not index.has_weights:
            return Checkpoint(index.id, states, None)
        weights: dict[str, np.ndarray] = {}
        for key, tensor in fixed.items():
            # Names that were not tied when they were saved are each read, so that a difference shows.
            weights |= {name: read(tensor, name) for name in {saved[n].name: n for n in names_of(key)}.values()}
        return Checkpoint(index.id, states, weights)


def _fixed_weights(manifest: Manifest) -> dict[str, PlacedTensor]:
    """The tensors of the state_dict that no call changes: in the model's dtypes, and laid out on ranks that run."""
    ranks = {worker.rank for worker in manifest.workers}
    first = Layout.replicated(placement(manifest.worker_names[0]))
    tensors = {}
    for tensor in (shard.tensor for shard in manifest.shards):
        if manifest.weights[key := tensor.name] and key not in manifest.states:
            dtype = dtypes.named(manifest.encodings[key].dtype_name) if key in manifest.encodings else tensor.dtype
            layout = tensor.layout if ranks.issuperset(tensor.layout.placement.ranks) else first
            tensors[key] = PlacedTensor.of(key, tensor.shape, dtype, layout)
    return tensors


def _path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"a checkpoint is the path of a folder, not {folder!r}")
    return Path(folder)
