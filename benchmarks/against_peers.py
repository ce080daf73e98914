"""Times placedc and its peers on the same two cores, interleaved, and prints a Markdown table for each workload.

Every contender lives in processes of its own, and all are ready before any is timed. They then take turns in rounds,
and a ratio is the median of the rounds' ratios, so a change in the machine's speed hits both sides of it alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from contenders import CONTENDERS, CORES
from workloads import WORKLOADS

TURN_SECONDS = 0.4
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.25

ENGINES = ["onnx-runtime", "openvino", "aot-inductor", "placedc-bf16", "openvino-bf16"]
DTENSOR = ["dtensor-compiled", "dtensor-aot-inductor"]
# The first contender of a workload is the one that the others are compared with.
DEFAULTS = {
    "minilm-1x32": ["placedc-tensor-parallel", "placedc-1-rank", *ENGINES, *DTENSOR],
    "bert-1x128": ["placedc-tensor-parallel", "placedc-1-rank", *ENGINES, *DTENSOR],
    "minilm-8x128": ["placedc-1-rank", "placedc-data-parallel", *ENGINES],
    "gpt2-1x128": ["placedc-1-rank", "placedc-tensor-parallel", *ENGINES],
    "vit-base": ["placedc-1-rank", *ENGINES],
    "resnet-50": ["placedc-1-rank", *ENGINES],
    "bert-8x128": ["placedc-pipeline", "placedc-data-parallel", "torch-pipelining"],
    "minilm-mixed": [name for name in CONTENDERS if "padded" in name or "each-text" in name],
}


class Server:
    def __init__(self, contender: str, workload: str, python: str, built: Path, plans: Path, stack: ExitStack) -> None:
        self.name, folder = contender, plans / contender
        folder.mkdir(parents=True, exist_ok=True)
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        # These two pin OpenBLAS to slower kernels.
        environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        environment |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [python, str(Path(__file__).with_name("serve.py")), contender, workload, str(folder), str(built)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log, "text": True, "bufsize": 1}
        self.processes = []
        for rank in range(CONTENDERS[contender].processes):
            self.processes.append(
                stack.enter_context(subprocess.Popen([*command, str(rank)], env=environment, **pipes))
            )
            stack.callback(self.processes[-1].kill)
        self.report = self._reply()
        if not self.report["error"] <= CONTENDERS[contender].tolerance:
            sys.exit(f"{contender} is wrong on {workload}: its error is {self.report['error']:.1e}")
        self.calls = max(2, round(TURN_SECONDS / self.time(2)))
        self.rounds: list[float] = []

    def time(self, calls: int) -> float:
        return statistics.median(self.ask(calls))

    def ask(self, request: int | str):
        time.sleep(PAUSE_SECONDS)
        for process in self.processes:
            print(request, file=process.stdin)
        return self._reply()

    def _reply(self):
        """That of the last rank, which is the one with a pipeline's result."""
        for process in self.processes:
            if not (line := process.stdout.readline()):
                self.log.seek(0)
                sys.exit(f"{self.name} failed:\n{self.log.read()[-3000:]}")
        return json.loads(line)


def compare(workload: str, contenders: list[str], arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        temporary = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        built, plans = ((kept or temporary) / workload for kept in (arguments.keep, arguments.keep_plans))
        built.mkdir(parents=True, exist_ok=True)
        pythons = {name: sys.executable if name.startswith("placedc") else arguments.peer_python for name in contenders}
        servers = [Server(name, workload, python, built, plans, stack) for name, python in pythons.items()]
        for _ in range(arguments.rounds):
            for server in servers:
                server.rounds.append(server.time(server.calls))
        remarks = [f"\n{server.name}: {remark}" for server in servers if (remark := server.ask("remark"))]
    print(f"\n| {workload} | ms | times as long as the first | error | mean distance | set-up, s |")
    print("| --- " * 6 + "|")
    for server in servers:
        ratio = statistics.median(theirs / ours for theirs, ours in zip(server.rounds, servers[0].rounds, strict=True))
        milliseconds, report = 1000 * statistics.median(server.rounds), server.report
        errors = f"{report['error']:.0e} | {report['distance']:.2g}"
        print(f"| {server.name} | {milliseconds:.2f} | {ratio:.2f} | {errors} | {report['setup']:.1f} |")
    print(*remarks, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(DEFAULTS)[:-2])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has requirements.txt installed")
    parser.add_argument("--keep", type=Path, help="a folder for the peers' exports, so that later runs set up quickly")
    parser.add_argument("--keep-plans", type=Path, help="the same for our plans, until the compiler changes")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    for workload in arguments.workloads:
        compare(workload, arguments.contenders or DEFAULTS[workload], arguments)


if __name__ == "__main__":
    main()
