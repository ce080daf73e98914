"""Tensors in files: the inputs and outputs of the commands."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePath

import numpy as np

from placedc import dtypes
from placedc.arrays import without_loss
from placedc.errors import InputError, suggestion
from placedc.plan.atomic import saving
from placedc.plan.lazy_array import read_whole
from placedc.plan.manifest import PlacedTensor
from placedc.plan.safetensors_file import SafetensorsFile


def read_tensors(path: str) -> dict[str, np.ndarray]:
    """From .npz, .npy or .safetensors. Arrays without names are `arr_0`, `arr_1`..., as `np.savez` calls them."""
    if Path(path).suffix.lower() == ".safetensors":
        return {name: read_whole(tensor) for name, tensor in SafetensorsFile(path, InputError).items()}
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            members = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and Python's own parser raise
        if "Object arrays" in str(error):
            raise InputError(
                f"{path} holds pickled objects, such as a dict or rows of unequal length, which are never loaded: "
                "save arrays of numbers, as in np.savez(path, **arrays)"
            ) from None
        cause = "" if "pickle" in str(error) else f": {error}"  # NumPy takes any file that it does not know for one
        raise InputError(f"{path} is damaged, or is not an .npz, .npy or .safetensors file{cause}") from None
    return _arrays_of(members, path)


def _arrays_of(members: Mapping[str, object], path: str) -> dict[str, np.ndarray]:
    """A zip of .npy files is an .npz too, with perhaps a folder around them, and the Finder's own files."""
    arrays = {name: member for name, member in members.items() if isinstance(member, np.ndarray)}
    if any(name.endswith("data.pkl") for name in members):
        raise InputError(f"{path} is from torch.save, and pickles are never loaded: use safetensors.torch.save_file")
    others = (name for name in members if name not in arrays and not name.endswith("/"))
    if stray := [name for name in others if not PurePath(name).name.startswith(".")]:
        raise InputError(f"{path} has `{stray[0]}`, which is damaged or is not an .npy file")
    folders = {name.rpartition("/")[0] + "/" for name in arrays}
    folder = folders.pop() if len(folders) == 1 else ""
    return {name.removeprefix(folder): array for name, array in arrays.items()}


def match_inputs(tensors: Mapping[str, np.ndarray], inputs: list[PlacedTensor], path: str) -> list[np.ndarray]:
    """The tensors of a file, in the order of an entry's inputs."""
    names = [tensor.name for tensor in inputs]
    by_position = {f"arr_{position}": name for position, name in enumerate(names)}
    named = {key if key in names else by_position.get(key, key): array for key, array in tensors.items()}
    takes = f"the plan takes {', '.join(names) or 'no input'}"
    if len(named) < len(tensors):
        raise InputError(f"{path} gives an input both by name and by position: {takes}")
    for key in named:
        if key not in names:
            raise InputError(f"{path} has `{key}`, but {takes}.{suggestion(key, names)}")
    if missing := [name for name in names if name not in named]:
        raise InputError(f"{path} lacks {', '.join(missing)}: {takes}")
    return [_from_storable(named[tensor.name], tensor) for tensor in inputs]


def write_tensors(path: str, tensors: Mapping[str, np.ndarray]) -> None:
    """As .npz, atomically. That format has no bfloat16, so such tensors are widened to float32."""
    with saving(path, InputError) as file, zipfile.ZipFile(file, "w") as archive:
        # `np.savez` would take an output named `file` for its own argument.
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(np.float32) if dtypes.is_bfloat16(array.dtype) else array
                )


def require_output(output: str, *inputs: str | None) -> None:
    """Refuses, before any work is done, an output that cannot be written or would destroy an input."""
    target = Path(os.path.realpath(output))
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"cannot write {output}: " + ("it is a folder" if target.is_dir() else "no such folder"))
    if any(given and Path(os.path.realpath(given)) == target for given in inputs):
        raise InputError(f"the output {output} would overwrite an input")


def _from_storable(array: np.ndarray, tensor: PlacedTensor) -> np.ndarray:
    if not dtypes.is_bfloat16(tensor.dtype) or dtypes.is_bfloat16(array.dtype):
        return array
    if array.dtype == np.dtype("V2"):  # what NumPy makes of bfloat16 when it saves it
        return array.view(dtypes.BFLOAT16)
    return without_loss(array, dtypes.BFLOAT16, f"`{tensor.name}`", InputError)
