"""The sort kernel for keys of up to 32 bits: a bitonic network over vectors.

A key and its position make one i64, so that plain integer order is the stable order. Where only the first few
positions are needed, a small buffer collects the vectors that beat the last of the best so far, and is sorted
whenever it fills.
"""

from mlir.dialects import arith

from placedc import dtypes
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, bits_of, integer_type, long
from placedc.codegen.scalars import any_lane
from placedc.ir.attributes import SORTED
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import stored_op
from placedc.ir.types import dtype_of, integer_from, shape_of
from placedc.sizes import Size, is_static, product, static, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.nest import bit_length
from placedc.targets.cpu.rows import generate_serial

_LAST = 2**63 - 1  # after every key


def generate_sort(frame: Frame) -> None:
    op = stored_op(frame.kernel, placed.SortOp)
    if dtype_of(op.input).itemsize > 4 or upper(shape_of(op.input)[-1]) >= 2**31:
        generate_serial(frame)
    else:
        _Sort(frame).generate()


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Sort:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest = frame, frame.nest
        self.op = op = stored_op(frame.kernel, placed.SortOp)
        *self.outer, self.size = shape_of(op.input)
        self.lanes = frame.target.lanes(dtypes.INT64)
        self.needed = integer_from(op.attributes[SORTED]) if SORTED in op.attributes else self.size
        self.kept = max(_power_of_two(upper(self.needed)), self.lanes)
        most = min(max(_power_of_two(upper(self.size)), self.lanes), max(4 * self.kept, 8 * self.lanes))
        self.keys = frame.scratch(most, dtypes.INT64)
        self.collects, self.levels = most < upper(self.size), most.bit_length() - 1
        self.capacity = most if self.collects or is_static(self.size) else self._live_capacity(most)

    def _live_capacity(self, most: int) -> Size:
        """The least power of two that holds a row."""
        last = self.nest.compute(self.size).at_least(self.lanes) - 1
        return self.nest.bind_size((long(1) << bit_length(last)) / self.lanes, 1, most // self.lanes) * self.lanes

    def generate(self) -> None:
        nest, rows = self.nest, product(self.outer)
        with self.frame.each_task(rows, rows * (10 * self.size + self.capacity * self.levels**2) // self.lanes) as row:
            self._clear(0)
            (self._collect if self.collects else self._take_all)(row)
            self._sort()

            def store(i: Index) -> None:
                self.frame.result[row * self.size + i] = self.keys[i] & 0xFFFFFFFF

            nest.sweep(self.needed, self.lanes, store)

    def _key(self, row: Index, i: Index) -> Register:
        x = self.frame.emitter.at(self.op.input, (*unflatten(row, self.outer), i))
        if x.is_float:  # adding 0 makes -0 equal to 0
            bits = (x + 0.0).convert(arith.bitcast, integer_type(32))
            x = x.compare("ne", x).select(2**31 - 1, (bits < 0).select(bits ^ (2**31 - 1), bits))
        elif bits_of(x.element) == 1:
            x = x.select(long(1), 0)
        x = x.resize(integer_type())
        key, live = ((~x if self.op.descending else x) << 32) | self.nest.compute(i), self.nest.live_lanes(i)
        return live.select(key, _LAST) if live else key

    def _clear(self, start: int) -> None:
        with self.nest.loop(self.capacity // self.lanes, start // self.lanes) as vector:
            self.keys[vector * self.lanes + self.nest.lanes(self.lanes)] = long(_LAST)

    def _take_all(self, row: Index) -> None:
        self.nest.sweep(self.size, self.lanes, lambda i: self.keys.__setitem__(i, self._key(row, i)))

    def _collect(self, row: Index) -> None:
        nest, lanes = self.nest, self.lanes
        filled, bar = (self.frame.scratch(1, dtypes.INT64) for _ in range(2))
        filled[Index()], bar[Index()] = long(0), long(_LAST)

        def offer(i: Index) -> None:
            keys = self._key(row, i)
            with nest.only_if(any_lane(keys < bar[Index()])):
                self.keys[nest.bind(filled[Index()], self.capacity) + nest.lanes(keys.lanes or 1)] = keys
                filled[Index()] = filled[Index()] + lanes
                with nest.only_if(filled[Index()] >= static(self.capacity)):
                    self._sort()
                    self._clear(self.kept)
                    filled[Index()], bar[Index()] = long(self.kept), self.keys[Index(self.needed - 1)]

        nest.sweep(self.size, lanes, offer)

    def _sort(self) -> None:
        nest, lanes, vectors = self.nest, self.lanes, self.capacity // self.lanes

        def place(start: Register) -> Index:
            return nest.bind(start, self.capacity) + nest.lanes(lanes)

        def within_vectors(lengths: list[Register | int]) -> None:
            with nest.loop(vectors) as vector:
                index = vector * lanes + nest.lanes(lanes)
                keys, positions = self.keys[index], nest.compute(index)
                for length in lengths:
                    stride = (length if isinstance(length, int) else lanes) // 2
                    while stride:
                        others = keys.shuffle(keys, [lane ^ stride for lane in range(lanes)])
                        takes_least = ((positions & stride) > 0) ^ (positions & length).compare("eq", 0)
                        keys, stride = takes_least.select(keys.at_most(others), keys.at_least(others)), stride // 2
                self.keys[index] = keys

        def across_vectors(length: Register, state: Registers) -> Registers:
            (stride,) = state
            with nest.loop(vectors // 2) as pair:
                number = nest.compute(pair * lanes)
                start = number + (number & -stride)
                first, second = place(start), place(start + stride)
                a, b, ascends = self.keys[first], self.keys[second], (start & length).compare("eq", 0)
                least, most = a.at_most(b), a.at_least(b)
                self.keys[first], self.keys[second] = ascends.select(least, most), ascends.select(most, least)
            return [stride >> 1]

        # Runs of each length are sorted alternately up and down, so that two of them make a bitonic one.
        within_vectors([2**power for power in range(1, lanes.bit_length())])
        if vectors != 1:
            with nest.loop(self.levels, stop=bit_length(nest.compute(vectors - 1))) as level:
                length = long(2 * lanes) << nest.compute(level)
                nest.repeat_while(
                    [length >> 1], lambda state: state[0] >= lanes, lambda state: across_vectors(length, state)
                )
                within_vectors([length])
