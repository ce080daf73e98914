"""An interpreter of PTX in NumPy. It sees what LLVM's optimiser and back end made of a kernel, and counts its bytes."""

import functools

import numpy as np

from standin.ptx import arithmetic, movement  # noqa: F401  # they register their instructions
from standin.ptx.memory import Fault, Memory
from standin.ptx.syntax import parse
from standin.ptx.threads import Threads

THREADS_AT_ONCE = 1 << 14  # each takes as much memory as the kernel has registers

_parse = functools.cache(parse)


def load_module(text, driver):
    """The kernels by name."""
    functions = _parse(text)
    helpers = {name: x for name, x in functions.items() if not x.is_kernel}
    return {name: Kernel(x, helpers, driver) for name, x in functions.items() if x.is_kernel}


class Kernel:
    """It adds to the driver's `traffic`. PTX does not say how large operands are, so it only keeps to allocations."""

    def __init__(self, function, helpers, driver):
        self._function, self._functions, self._driver = function, {function.name: function, **helpers}, driver
        self.name, self.max_threads, self.sizes = function.name, function.max_threads, [0] * len(function.parameters)
        self.static_bytes = sum(x.size for x in function.variables.values() if x.space == "shared")

    def run(self, blocks, threads, shared, addresses):
        """Gives the first fault, if there is one."""
        memory = Memory(array for array, _ in self._driver.blocks.values())
        for numbers in np.array_split(np.arange(blocks), len(range(0, blocks * threads, THREADS_AT_ONCE))):
            batch = Threads(self._functions, memory, numbers, blocks, threads, shared)
            for name, address in zip(self._function.parameters, addresses, strict=True):
                batch.parameters[name] = np.broadcast_to(np.array([address], np.uint64), (batch.count, 1))
            try:
                with np.errstate(all="ignore"):
                    batch.run(self._function)
            except Fault as fault:
                return str(fault)
            memory.drop_scratch()
        self._driver.traffic.append(memory.traffic(self.name, blocks))
        return ""
