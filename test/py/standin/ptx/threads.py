"""Runs all the threads of some blocks as one vector.

Threads that branch apart wait at their own places. Those furthest behind go first, which brings them together again.
"""

from collections import defaultdict

import numpy as np

from standin.ptx.memory import Fault
from standin.ptx.syntax import BITS, TYPES, Not, Register

WARP = 32
HANDLERS = {}  # by opcode, a function of the threads and the instruction
_WARP_WIDE = {"shfl", "vote", "redux", "mma", "ldmatrix", "movmatrix"}


def handles(*opcodes):
    def register(handler):
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


def is_float(type_):
    return "f" in type_


class Threads:
    """`active` has the numbers of those that the present instruction is for. Values have an element for each."""

    def __init__(self, functions, memory, blocks, grid, size, dynamic_bytes):
        self.functions, self.memory, self.size, self.count = functions, memory, size, len(blocks) * size
        self.active = self._chosen = everyone = np.arange(self.count)
        self._is_alive, self._registers = np.ones(self.count, bool), {}
        self.parameters = defaultdict(lambda: np.zeros((self.count, 64), np.uint8))
        special = {"%tid.x": everyone % size, "%ctaid.x": blocks[everyone // size], "%laneid": everyone % WARP}
        self._names = special | {"%ntid.x": size, "%nctaid.x": grid}
        # By space, the address at which each thread's view of it starts. Others have the host's addresses.
        self.windows = {}
        for space, sharers in (("shared", size), ("local", 1)):
            end = 0
            for name, variable in (x for function in functions.values() for x in function.variables.items()):
                if variable.space == space and name not in self._names:
                    self._names[name] = end
                    end += (dynamic_bytes if name == "dynamic_shared" else variable.size) + 127 & -128
            self.windows[space] = memory.scratch(self.count // sharers * end) + everyone // sharers * end, end
        for name, variable in (x for function in functions.values() for x in function.variables.items()):
            if variable.space in ("global", "const"):
                self._names[name] = memory.scratch(variable.size, variable.values)

    def bits(self, operand, type_):
        """Cut or extended to the type's size."""
        if isinstance(operand, Register):
            return self._register(operand)[self._chosen].astype(BITS[type_], copy=False)
        if isinstance(operand, Not):
            return ~self.bits(operand.predicate, type_)
        value = self._names[operand] if isinstance(operand, str) else operand
        value = value[self._chosen] if isinstance(value, np.ndarray) else np.full(len(self.active), value, np.uint64)
        return value.astype(BITS[type_])

    def read(self, operand, type_):
        """Floats come as f64, and pairs in two columns."""
        value = self.bits(operand, type_).view(TYPES[type_])
        value = value.astype(np.float64) if is_float(type_) else value
        return value.reshape(-1, 2) if type_.endswith("x2") else value

    def write(self, register, value, type_):
        """A signed value is extended to the register's size."""
        if register != "_":
            value = np.ascontiguousarray(value, TYPES[type_]).reshape(-1)
            self._register(register)[self._chosen] = value.view(BITS[type_]) if is_float(type_) else value

    def run(self, function):
        """Until the active threads have all returned."""
        entered, waiting = self.active, {0: self.active}
        joins = set(function.labels.values())
        while waiting:
            position = self._take_next(function, waiting)
            while True:
                instruction, position = function.instructions[position], position + 1
                staying = self._execute(function, instruction, waiting)
                if staying is not None or position in joins or self._meeting(function.instructions[position]):
                    _join(waiting, position, self.active if staying is None else staying)
                    break
        self._select(entered)

    def _execute(self, function, instruction, waiting):
        """For a jump, gives the threads that do not take it."""
        everyone = self.active
        passes = instruction.guard and self.bits(instruction.guard, "pred")
        taking = everyone if passes is None else everyone[passes]
        if instruction.opcode in ("bra", "brx", "ret", "exit"):
            if instruction.opcode == "bra":
                _join(waiting, function.labels[instruction.operands[0]], taking)
            elif instruction.opcode == "brx":
                choice, table = instruction.operands
                choices = self.bits(choice, "u32")[slice(None) if passes is None else passes]
                for number in np.unique(choices):
                    _join(waiting, function.labels[function.jump_tables[table][number]], taking[choices == number])
            elif function.is_kernel:
                self._is_alive[taking] = False
            return everyone[:0] if passes is None else everyone[~passes]
        if len(taking):
            self._select(taking)
            try:
                HANDLERS[instruction.opcode](self, instruction)
            except Exception as error:
                cause = error if isinstance(error, Fault) else f"the interpreter fails with {error!r}"
                raise Fault(f"at `{instruction.text}`, {cause}") from error
            self._select(everyone)
        return None

    def _take_next(self, function, waiting):
        """Makes active some threads that can go on, and gives their position."""
        for position in sorted(waiting, key=lambda x: (bool(self._meeting(function.instructions[x])), x)):
            arrived = waiting.pop(position)
            group = self._meeting(function.instructions[position])
            if group and len(arrived) < self.count:
                alive = self._is_alive.reshape(-1, group).sum(1)
                is_whole = (np.bincount(arrived // group, minlength=len(alive)) == alive)[arrived // group]
                _join(waiting, position, arrived[~is_whole])
                arrived = arrived[is_whole]
            if len(arrived):
                self._select(arrived)
                return position
        raise Fault("threads wait for each other at different instructions")

    def _meeting(self, instruction):
        """How many threads wait for each other at the instruction, if any do."""
        if instruction.opcode in ("bar", "barrier"):
            return WARP if "warp" in instruction else self.size
        return WARP if instruction.opcode in _WARP_WIDE else 0

    def _select(self, threads):
        self.active, self._chosen = threads, slice(None) if len(threads) == self.count else threads

    def _register(self, register):
        if register not in self._registers:
            self._registers[register] = ~np.zeros(self.count, register.bits)
        return self._registers[register]


def _join(waiting, position, threads):
    if len(threads):
        waiting[position] = np.sort(np.concatenate([waiting[position], threads])) if position in waiting else threads


@handles("call")
def call(threads, instruction):
    *results, name, arguments = instruction.operands
    callee, parameters = threads.functions[name], threads.parameters
    for inner, outer in zip(callee.parameters, arguments, strict=True):
        parameters[inner] = parameters[outer].copy()
    threads.run(callee)
    for inner, outer in zip(callee.results, results[0] if results else [], strict=True):
        parameters[outer] = parameters[inner].copy()


@handles("bar", "barrier", "fence", "membar", "griddepcontrol", "prefetch", "nanosleep")
def order(threads, instruction):
    """`Threads.run` holds threads at barriers. Memory is always up to date, and kernels never overlap."""
    assert "red" not in instruction and "arrive" not in instruction


@handles("trap")
def trap(threads, instruction):
    raise Fault("a thread traps")
