"""The commonest call, in as few steps of Python as it can take: they are most of a small model's time."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placedc import dtypes
from placedc.arrays import ALIGNMENT
from placedc.plan.signature import Signature
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Schedule

DECLINED: Any = object()

DirectCall = Callable[[Sequence[Any]], Any]


def direct_call(
    signature: Signature, inputs: Sequence[Port], outputs: Sequence[Port], schedule: Schedule, may_cancel: bool
) -> DirectCall | None:
    """A call with positional NumPy arrays, if every tensor is one buffer. It gives DECLINED for anything else.

    That includes every mistake, so the general path is the only one that has to explain any.
    """
    if signature.flat_count is None or not all(map(_is_simple, (*inputs, *outputs))):
        return None
    count, is_one_tensor, places = len(inputs), signature.output.kind == "tensor", [None] * len(outputs)
    taken: list[Any] = [
        (n, x.shape, x.dtype, x.only, _pointer(x) if x.is_large else None) for n, x in enumerate(inputs)
    ]
    copied: list[Any] = [(n, x.only) for n, x in enumerate(outputs) if not x.is_large]
    fresh = [
        (n, x.shape, x.dtype, x.only.nbytes + ALIGNMENT, _pointer(x))
        for n, x in enumerate(outputs)
        if x.is_large and x.only is not None
    ]
    homes = [(_pointer(x), _pointer(x).value) for x in (*inputs, *outputs) if x.is_large]
    ndarray, addressof = np.ndarray, ctypes.addressof
    first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer

    def call(args: Sequence[Any]) -> Any:
        if len(args) != count:
            return DECLINED
        made: list[Any] = places.copy()
        try:
            for n, shape, dtype, own, pointer in taken:
                value = args[n]
                if type(value) is not ndarray or value.shape != shape or value.dtype is not dtype:
                    return DECLINED
                if pointer is None:
                    own[...] = value
                elif value.flags.carray:
                    pointer.value = addressof(first_byte(value))
                else:
                    return DECLINED
            for n, shape, dtype, size, pointer in fresh:
                raw = np.empty(size, dtypes.UINT8)
                address = addressof(first_byte(raw))
                skipped = -address % ALIGNMENT
                made[n], pointer.value = ndarray(shape, dtype, raw, skipped), address + skipped
            schedule.run(may_cancel)
        finally:
            for pointer, home in homes:
                pointer.value = home
        for n, own in copied:
            made[n] = own.copy()
        return made[0] if is_one_tensor else signature.unflatten(made)

    return call


def _is_simple(port: Port) -> bool:
    """Python's buffer protocol, which is the quick way to an array's address, does not know bfloat16."""
    is_one_buffer = port.only is not None and len(set(port.cells.values())) == 1
    return is_one_buffer and not (port.is_large and dtypes.is_bfloat16(port.dtype))


def _pointer(port: Port) -> ctypes.c_void_p:
    return next(iter(port.cells.values())).pointer
