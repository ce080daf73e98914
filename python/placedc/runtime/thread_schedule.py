"""Exchanges between ranks that are threads of one process.

No piece is copied. A received piece resolves to its address in the sender's memory, and an exchange to waits: for the
senders to have made the pieces, and for earlier receivers to be done with memory that is about to be used again.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from placedc.plan.program import Exchange, Program, Step, places_of
from placedc.runtime import native
from placedc.runtime.schedule import Binding, Processors, Schedule, arrivals_of


class ThreadSchedule(Schedule):
    def __init__(self, bindings: Mapping[int, Binding], processors: Processors) -> None:
        # By exchange and worker: its kernels before the exchange; and by exchange and sender: what each receiver needs.
        self._ready: dict[tuple[int, int], int] = {}
        self._done: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        self._match_pieces(bindings)
        super().__init__(bindings, processors)

    def _match_pieces(self, bindings: Mapping[int, Binding]) -> None:
        queues: dict[tuple[int, int, int], deque[native.Operand]] = defaultdict(deque)
        for worker, binding in bindings.items():
            for count, step in _counted(binding.program):
                if isinstance(step, Exchange):
                    self._ready[step.id, worker] = count
                    for piece in step.sent:
                        queues[step.id, worker, piece.targets[binding.position]].append(binding.operand(piece.place))
        for worker, binding in bindings.items():
            origins: list[tuple[int, int]] = []  # of each received piece: its exchange's id, and who sent it
            for count, step in _counted(binding.program):
                if isinstance(step, Exchange):
                    arrivals = [(step.id, piece.sources[binding.position]) for piece in step.received]
                    binding.received += [queues[exchange, source, worker].popleft() for exchange, source in arrivals]
                    origins += arrivals
                    continue
                for place in places_of(step):
                    if place.space == "received":
                        self._done[origins[place.number]][worker] = count + 1

    def _steps(self, worker: int, binding: Binding) -> list[native.Step]:
        steps, arrivals = [], arrivals_of(binding.program)
        waits: list[tuple[int, int]] = []  # a peer, and how many kernels it must have finished
        for moment, (count, step) in enumerate(_counted(binding.program)):
            for exchange in arrivals[moment]:
                sources = (piece.sources[binding.position] for piece in exchange.received)
                waits += [(source, self._ready[exchange.id, source]) for source in sources]
            if isinstance(step, Exchange):
                waits += [wait for earlier in step.reclaims for wait in self._done[earlier, worker].items()]
                continue
            steps += [native.Step(native.WAIT, *wait) for wait in dict(sorted(waits)).items() if wait[0] != worker]
            steps.append(self._computation(worker, binding, step, count))
            waits.clear()
        return steps


def _counted(program: Program) -> Iterable[tuple[int, Step]]:
    """Each step, with the number of kernels and checks before it."""
    count = 0
    for step in program.steps:
        yield count, step
        count += not isinstance(step, Exchange)
