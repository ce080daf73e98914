"""The instructions that move values: between registers, memory and the threads of a warp."""

import numpy as np

from standin.ptx.memory import Fault
from standin.ptx.syntax import BITS, TYPES
from standin.ptx.threads import WARP, handles, is_float

_SPACES = ("global", "shared", "local", "param", "const")
_LANES = np.arange(WARP)
_COMBINERS = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "inc": lambda old, limit: old + 1 if old < limit else 0,
    "dec": lambda old, limit: old - 1 if 0 < old <= limit else limit,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _locate(threads, address, space, dtype, count, is_written, among=slice(None)):
    """An array, and an index into it that has a row for each thread."""
    if space == "param":
        columns = address.offset // dtype.itemsize + np.arange(count)
        return threads.parameters[address.base].view(dtype), (threads.active[:, None], columns)
    addresses = (threads.read(address.base, "s64") + address.offset)[among]
    if space in threads.windows:
        starts, size = threads.windows[space]
        addresses = addresses & 0xFFFFFFFF
        if (addresses + dtype.itemsize * count > size).any():
            raise Fault(f"an access to {space} memory is out of bounds")
        addresses = addresses + starts[threads.active][among]
    return threads.memory.locate(addresses, dtype, count, is_written, space not in threads.windows)


@handles("mov")
def move(threads, instruction):
    (target, source), type_ = instruction.operands, instruction.type
    part = f"b{8 * BITS[type_].itemsize // max(len(_listed(target)), len(_listed(source)))}"
    part = "pred" if type_ == "pred" else part
    if isinstance(source, list):
        threads.write(target, np.stack([threads.bits(x, part) for x in source], 1).view(BITS[type_]), type_)
    else:
        parts = threads.bits(source, type_).view(BITS[part]).reshape(len(threads.active), -1)
        for register, column in zip(_listed(target), parts.T, strict=True):
            threads.write(register, column, part)


@handles("cvta")
def convert_address(threads, instruction):
    address = threads.read(instruction.operands[1], "s64")
    if (space := instruction.one_of(_SPACES)) in threads.windows:
        address = address + threads.windows[space][0][threads.active] * (-1 if "to" in instruction else 1)
    threads.write(instruction.operands[0], address, "s64")


@handles("ld")
def load(threads, instruction):
    targets, type_ = _listed(instruction.operands[0]), instruction.type
    type_ = f"b{8 * BITS[type_].itemsize}" if is_float(type_) else type_
    array, index = _locate(
        threads, instruction.operands[1], instruction.one_of(_SPACES), TYPES[type_], len(targets), False
    )
    for register, column in zip(targets, array[index].T, strict=True):
        threads.write(register, column, type_)


@handles("st")
def store(threads, instruction):
    sources, type_ = _listed(instruction.operands[1]), instruction.type
    array, index = _locate(
        threads, instruction.operands[0], instruction.one_of(_SPACES), BITS[type_], len(sources), True
    )
    array[index] = np.stack([threads.bits(x, type_) for x in sources], 1)


@handles("cp")
def copy_async(threads, instruction):
    """It copies at once. Only the stand-in's own threads notice a missing wait."""
    assert "bulk" not in instruction
    if instruction.operands[1:]:
        target, source, size, *given = instruction.operands
        present = threads.read(given[0], "u32") if given else np.full(len(threads.active), size)
        values = np.zeros((len(present), size), np.uint8)
        array, index = _locate(threads, source, "global", BITS["b8"], size, False, present > 0)
        values[present > 0] = array[index]
        array, index = _locate(threads, target, "shared", BITS["b8"], size, True)
        array[index] = values * (np.arange(size) < present[:, None])


@handles("atom", "red")
def atomic(threads, instruction):
    """The threads go in a shuffled order, as a GPU promises none."""
    address, *sources = instruction.operands[instruction.opcode == "atom" :]
    type_, combine = instruction.type, _COMBINERS[instruction.one_of(_COMBINERS)]
    array, index = _locate(threads, address, instruction.one_of(_SPACES), TYPES[type_], 1 + ("x" in type_), True)
    values, old = [threads.bits(x, type_).view(TYPES[type_]).reshape(index.shape) for x in sources], array[index]
    for thread in np.random.default_rng(0).permutation(len(index)):
        old[thread] = array[index[thread]]
        array[index[thread]] = combine(old[thread], *(x[thread] for x in values))
    if instruction.opcode == "atom":
        threads.write(instruction.operands[0], old, type_)


def _by_warp(threads, values):
    if len(threads.active) % WARP or (threads.active.reshape(-1, WARP) % WARP != _LANES).any():
        raise Fault("a part of a warp is missing")
    return values.reshape(-1, WARP, *values.shape[1:])


@handles("shfl")
def shuffle(threads, instruction):
    value, step, limits = (_by_warp(threads, threads.read(x, "s32")) for x in instruction.operands[1:4])
    step, segment = step & 31, limits >> 8 & 31
    first, mode = _LANES & segment, instruction.one_of(("up", "down", "bfly", "idx"))
    bound = first | limits & 31 & ~segment
    lane = {"up": _LANES - step, "down": _LANES + step, "bfly": _LANES ^ step, "idx": first | step & ~segment}[mode]
    is_valid = lane >= bound if mode == "up" else lane <= bound
    results = (np.take_along_axis(value, np.where(is_valid, lane, _LANES), 1), "s32"), (is_valid, "pred")
    for register, result in zip(_listed(instruction.operands[0]), results, strict=False):
        threads.write(register, *result)


@handles("vote", "redux")
def reduce_warp(threads, instruction):
    values = _by_warp(
        threads, threads.read(instruction.operands[1], "pred" if instruction.opcode == "vote" else instruction.type)
    )
    if "ballot" in instruction:
        total = (values.astype(np.int64) << _LANES).sum(1)
    else:
        combiners = _COMBINERS | {"all": np.logical_and, "any": np.logical_or}
        total = combiners[instruction.one_of(combiners)].reduce(values, 1)
    threads.write(instruction.operands[0], total.repeat(WARP), instruction.type)


def _write_fragment(threads, register, matrices):
    threads.write(register, np.ascontiguousarray(matrices).view(np.uint32), "b32")


@handles("ldmatrix")
def load_matrices(threads, instruction):
    targets = _listed(instruction.operands[0])
    gives_row = threads.active % WARP < 8 * len(targets)
    array, index = _locate(
        threads, instruction.operands[1], instruction.one_of(_SPACES), BITS["b16"], 8, False, gives_row
    )
    matrices = array[index].reshape(len(_by_warp(threads, gives_row)), len(targets), 8, 8)
    for register, matrix in zip(targets, matrices.swapaxes(0, 1), strict=True):
        _write_fragment(threads, register, matrix.mT if "trans" in instruction else matrix)


@handles("movmatrix")
def transpose_matrix(threads, instruction):
    halves = _by_warp(threads, threads.bits(instruction.operands[1], "b32")).view(np.uint16)
    _write_fragment(threads, instruction.operands[0], halves.reshape(-1, 8, 8).mT)


@handles("mma")
def multiply_matrices(threads, instruction):
    """Of 16-bit floats, with sums in f32. In the order of the lanes, a fragment's elements are its rows."""
    assert instruction.one_of(("m16n8k16", "m16n8k8")) and instruction.types[::3] == ["f32", "f32"]
    targets, left, right, sums = instruction.operands
    a, b = (
        [_by_warp(threads, threads.read(x, f"{instruction.types[1]}x2")).reshape(-1, 8, 8) for x in side]
        for side in (left, right)
    )
    for half in range(2):
        total = np.stack([threads.read(x, "f32") for x in sums[2 * half :][:2]], 1).reshape(-1, 8, 8)
        total += sum(rows @ columns.mT for rows, columns in zip(a[half::2], b, strict=True))
        for register, column in zip(targets[2 * half :][:2], total.reshape(-1, 2).T, strict=True):
            threads.write(register, column, "f32")
