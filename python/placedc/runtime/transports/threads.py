"""Between ranks that are threads of one process, no piece is copied: its receiver reads it in the sender's memory.

Threads count the kernels and checks that they have finished. So a send or a release is only a point in that count, and
an await waits for its peers to pass it.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from placedc.plan.program import Await, Check, Command, Receive, Release, Run, Send
from placedc.runtime.buffers import Binding, Buffer
from placedc.runtime.schedule import WAIT, Step, Transport


class ThreadTransport(Transport):
    def __init__(self, bindings: Sequence[Binding]) -> None:
        self._counts: dict[tuple[int, type, int], int] = {}  # by worker, command and exchange
        self._peers: dict[tuple[int, str, int], list[int]] = {}  # by worker, side and exchange
        self._sent: dict[tuple[int, int], deque[tuple[Buffer, int]]] = defaultdict(deque)  # by source and target
        for binding in bindings:
            count = 0
            for step in binding.program.steps:
                count += isinstance(step, Run | Check)
                if isinstance(step, Send | Release):
                    self._counts[binding.worker, type(step), step.exchange] = count
                for piece in step.pieces if isinstance(step, Send) else ():
                    self._sent[binding.worker, piece.peers[binding.position]].append(binding.locate(piece.place))

    def steps(self, binding: Binding, command: Command) -> list[Step]:
        worker, exchange = binding.worker, command.exchange
        if isinstance(command, Send | Receive):
            peers = [piece.peers[binding.position] for piece in command.pieces]
            self._peers[worker, command.side, exchange] = sorted(set(peers) - {worker})
            if isinstance(command, Receive):
                binding.received += [self._sent[source, worker].popleft() for source in peers]
        elif isinstance(command, Await):
            point = Release if command.side == "send" else Send
            peers = self._peers[worker, command.side, exchange]
            return [Step(WAIT, peer, self._counts[peer, point, exchange]) for peer in peers]
        return []
