"""Tensors in files: the inputs and outputs of the commands."""

import difflib
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from placedc import dtypes
from placedc.errors import InputError
from placedc.plan.atomic import replacing
from placedc.plan.manifest import PlacedTensor
from placedc.runtime.given_weights import read_safetensors
from placedc.runtime.global_tensor import without_loss


def read_tensors(path: str) -> dict[str, np.ndarray]:
    """From .npz, .npy or .safetensors. Arrays without names are `arr_0`, `arr_1`..., as `np.savez` calls them."""
    if Path(path).suffix.lower() == ".safetensors":
        return read_safetensors(path, InputError)
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, or is not an .npz, .npy or .safetensors file of numbers") from None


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
            close = difflib.get_close_matches(key, names, 1)
            raise InputError(f"{path} has `{key}`, but {takes}" + (f". Did you mean `{close[0]}`?" if close else ""))
    if missing := [name for name in names if name not in named]:
        raise InputError(f"{path} lacks {', '.join(missing)}: {takes}")
    return [_from_storable(named[tensor.name], tensor) for tensor in inputs]


def write_tensors(path: str, tensors: Mapping[str, np.ndarray]) -> None:
    """As .npz, atomically. That format has no bfloat16, so such tensors are widened to float32."""
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            # `np.savez` would take an output named `file` for its own argument.
            for name, array in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member, array.astype(np.float32) if dtypes.is_bfloat16(array.dtype) else array
                    )
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def require_output(output: str, *inputs: str | None) -> None:
    """Refuses, before any work is done, an output that cannot be written or would destroy an input."""
    target = Path(output).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"cannot write {output}: " + ("it is a folder" if target.is_dir() else "no such folder"))
    if any(given and Path(given).resolve() == target for given in inputs):
        raise InputError(f"the output {output} would overwrite an input")


def _from_storable(array: np.ndarray, tensor: PlacedTensor) -> np.ndarray:
    if not dtypes.is_bfloat16(tensor.dtype) or dtypes.is_bfloat16(array.dtype):
        return array
    if array.dtype == np.dtype("V2"):  # what NumPy makes of bfloat16 when it saves it
        return array.view(dtypes.BFLOAT16)
    return without_loss(array, dtypes.BFLOAT16, f"`{tensor.name}`", InputError)
