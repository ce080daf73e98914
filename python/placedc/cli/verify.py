"""Compare a plan's outputs with those of PyTorch running the model."""

import argparse
import math
from typing import Any

import numpy as np

import placedc
from placedc import dtypes
from placedc.arrays import as_array, is_torch_tensor
from placedc.cli.loading import (
    FlatEntry,
    add_load_arguments,
    add_size_argument,
    entries_named,
    entry_for_file,
    is_language_model,
    load,
)
from placedc.errors import InputError
from placedc.plan.encoding import coarsest_precision
from placedc.plan.signature import RANDOM_STATE
from placedc.report.sized import require_sizes

# Of the error over the largest value. A 16-bit result is rounded at other places than PyTorch rounds it.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# Of a plan with rounded weights. Another model is off by about 1.
PRECISION_TOLERANCES = {"bf16": 5e-2, "int8": 5e-2, "w8a8": 0.1, "int4": 0.3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="what the plan was compiled from: a .pt2 file, hf:MODEL or a .gguf file")
    parser.add_argument("plan", help="a file from `placedc compile`")
    parser.add_argument(
        "inputs",
        nargs="?",
        help="a file of inputs (default: the examples in the .pt2 file); for a language model, of text",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="of the error over the largest value (default: 1e-4 in float32), or of the KL divergence",
    )
    add_size_argument(parser, "that of the inputs, which are cut or repeated to fit")
    add_load_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from placedc.frontend.capture.exported import load_program

    plan = placedc.Plan.open(arguments.plan)
    if is_language_model(arguments.model):
        from placedc.cli.verify_generator import verify_generator

        return verify_generator(plan, arguments)
    if RANDOM_STATE in plan.manifest.states:
        raise InputError("the plan draws random values, which differ from PyTorch's: export the model in eval mode")
    program = load_program(arguments.model)
    if arguments.inputs:
        entry, inputs = entry_for_file(plan.manifest, arguments.entry, arguments.inputs)
    elif program.example_inputs is None:
        raise InputError(f"{arguments.model} holds no example inputs: give a file of inputs")
    else:
        entry = entries_named(plan.manifest, arguments.entry)[0]
        inputs = [as_array(leaf) for leaf in entry.signature.flatten(*program.example_inputs)]
    require_sizes(plan.manifest, given := dict(arguments.size))
    if given:
        sizes = entry.sizes_of(inputs) | given
        inputs = [
            _resized(array, tensor.sized(sizes).shape) for array, tensor in zip(inputs, entry.inputs, strict=True)
        ]
    with load(plan, arguments) as run:
        outputs = entry.call(run, [array.copy() for array in inputs])
    expected = _run_in_torch(program, entry, inputs)
    if len(expected) != len(outputs):
        raise InputError(
            f"the program has {len(expected)} outputs and the plan {len(outputs)}: they are different models"
        )

    failures, precision = 0, coarsest_precision(plan.manifest.encodings.values())
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        error = relative_error(got, wanted)
        default = max(TOLERANCES.get(wanted.dtype.name, 0), PRECISION_TOLERANCES.get(precision or "", 0))
        tolerance = default if arguments.tolerance is None else arguments.tolerance
        failures += not error <= tolerance
        verdict = "ok" if error <= tolerance else "MISMATCH"
        print(f"{name}: {verdict}, error {error:.1e} of the largest value (tolerance {tolerance:g})")
        if precision and got.shape == wanted.shape and got.size:
            print(f"  {precision} costs: {_cost(got, wanted)}")
    return int(failures > 0)


def _cost(got: np.ndarray, wanted: np.ndarray) -> str:
    if not dtypes.is_float(wanted.dtype):
        return f"{np.mean(got != wanted):.1%} of the values differ"
    got, wanted = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (got, wanted))
    cost = f"an RMS error of {_norm(got - wanted) / (_norm(wanted) or 1):.2%} of the values' RMS"
    if got.ndim < 2 or got.shape[-1] < 2:
        return cost
    agrees = got.argmax(-1) == wanted.argmax(-1)
    return f"{cost}; top-1 agreement along the last dimension {agrees.mean():.1%}"


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x))


def _largest(x: np.ndarray) -> float:
    magnitudes = np.abs(x)
    return magnitudes.max(initial=0)


def _resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """Infinite if the shapes, the dtypes, or the places of infinities and NaNs differ."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return math.inf
    if not dtypes.is_float(wanted.dtype):
        return 0.0 if np.array_equal(got, wanted) else math.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    return _largest(got[finite] - wanted[finite]) / (_largest(wanted[finite]) or 1)


def _run_in_torch(program: Any, entry: FlatEntry, inputs: list[np.ndarray]) -> list[np.ndarray]:
    import torch
    from torch.utils import _pytree as pytree

    from placedc.frontend.tensors import from_numpy

    args, kwargs = entry.signature.nest([from_numpy(array) for array in inputs])
    try:
        with torch.no_grad():
            outputs = program.module()(*args, **kwargs)
    except Exception as error:  # whatever the user's program raises
        raise InputError(f"PyTorch cannot run the program on the plan's inputs: {error}") from None
    return [as_array(leaf) for leaf in pytree.tree_leaves(outputs) if is_torch_tensor(leaf)]
