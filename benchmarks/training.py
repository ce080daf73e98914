"""A small GPT's training step on two ranks of one thread each, against DDP over gloo. Then its memory, by option.

All contenders start from the same weights, take turns in rounds, and must agree on the loss after their warm-up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from small_gpt import Gpt

RANKS, WARM_UP = 2, 3
DATA_PARALLEL = {"placement": "cpu:0,1", "sbp": {"ids": "S(0)", "labels": "S(0)"}}
PIPELINE = {"stages": ["cpu:0", "cpu:1"], "microbatches": 4}
PEERS = ("DDP", "DDP, torch.compile")
OURS = {
    "placedc": {},
    "placedc, zero=1": {"zero": 1},
    "placedc, zero=1, bf16": {"zero": 1, "precision": "bf16"},  # the peers are in fp32
}
Timer = Callable[[int], tuple[list[float], float]]  # makes some steps; gives the seconds of each, and the last loss


def workload() -> tuple[Gpt, torch.Tensor]:
    torch.manual_seed(0)
    return Gpt(), torch.randint(8192, (2, 8, 128))


def timer(step: Callable[[], torch.Tensor]) -> Timer:
    def run(steps: int) -> tuple[list[float], float]:
        seconds = []
        for _ in range(steps):
            start = time.perf_counter()
            loss = step().item()
            seconds.append(time.perf_counter() - start)
        return seconds, loss

    return run


def ddp_timer(rank: int, compiled: bool) -> Timer:
    model, batch = workload()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward, rows = torch.compile(wrapped) if compiled else wrapped, batch.chunk(RANKS, 1)[rank].contiguous()

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward(*rows)
        loss.backward()
        optimizer.step()
        return loss

    return timer(step)


def serve(rank: int, store: str) -> None:
    """One rank of the peers. Each line of input names one of them, and a number of steps."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    timers = {name: ddp_timer(rank, name != "DDP") for name in PEERS}
    for name, steps in map(json.loads, sys.stdin):
        print(json.dumps(timers[name](steps)), file=replies)
    torch.distributed.destroy_process_group()


def peer_timers(python: str, stack: ExitStack) -> dict[str, Timer]:
    store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    commands = ([python, __file__, "--serve", str(rank), store] for rank in range(RANKS))
    ranks = [stack.enter_context(subprocess.Popen(command, env=environment, **pipes)) for command in commands]
    for rank in ranks:  # each waits for the others to end, so all must hear of the end before any is waited for
        stack.callback(rank.stdin.close)

    def run(name: str, steps: int) -> tuple[list[float], float]:
        for rank in ranks:
            print(json.dumps([name, steps]), file=rank.stdin, flush=True)
        seconds, losses = zip(*(json.loads(rank.stdout.readline()) for rank in ranks), strict=True)
        return seconds[0], statistics.mean(losses)

    return {name: lambda steps, name=name: run(name, steps) for name in PEERS}


def compile_step(checkpointed: bool = False, **options: object):
    import placedc as pc  # which the peers' Python need not have

    model, batch = workload()
    if checkpointed:
        pc.set_checkpointing(model.blocks)
    return pc.compile_training(model, tuple(batch), optimizer=torch.optim.AdamW(model.parameters()), **options)


def compare_times(peer_python: str, rounds: int, steps: int) -> None:
    import placedc as pc

    with ExitStack() as stack:
        timers, (_, batch) = peer_timers(peer_python, stack), workload()
        for name, options in OURS.items():
            run = stack.enter_context(pc.load(compile_step(**DATA_PARALLEL | options), threads=RANKS))
            timers[name] = timer(lambda run=run: run(*batch))
        losses = {name: run(WARM_UP)[1] for name, run in timers.items()}
        if any(abs(loss - losses["DDP"]) > (1e-2 if "bf16" in name else 1e-3) for name, loss in losses.items()):
            raise SystemExit(f"the contenders disagree on the loss: {losses}")
        seconds = {name: [] for name in timers}
        for _ in range(rounds):
            for name, run in timers.items():
                seconds[name] += run(steps)[0]
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best_peer = min(medians[name] for name in PEERS)
    print("| Contender | Median step, ms | Fastest, ms | Speed over the best peer |\n| --- | --- | --- | --- |")
    for name, median in medians.items():
        print(f"| {name} | {median * 1e3:.0f} | {min(seconds[name]) * 1e3:.0f} | {best_peer / median:.2f}x |")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def compare_memory() -> None:
    """What the plan says that each rank needs, and how much this process grows when it loads and runs both ranks."""
    import placedc as pc

    _, batch = workload()
    accumulating = {**DATA_PARALLEL, "microbatches": 2}
    cases = {f"2 microbatches, zero={zero}": {**accumulating, "zero": zero} for zero in range(4)}
    cases |= {"1 microbatch": DATA_PARALLEL, "1 microbatch, checkpointed": {**DATA_PARALLEL, "checkpointed": True}}
    cases |= {f"2 stages, 4 microbatches, {name}": {**PIPELINE, "schedule": name} for name in ("gpipe", "1f1b")}
    print("| Options | Weights and optimizer state, MiB | Peak, MiB | Resident growth, MiB |\n|" + " --- |" * 4)
    for name, options in cases.items():
        plan = compile_step(**options)
        columns = (
            " / ".join(f"{x / 2**20:.0f}" for x in sizes.values()) for sizes in (plan.weight_bytes, plan.peak_bytes)
        )
        before = resident_bytes()
        with pc.load(plan, threads=RANKS) as run:
            run(*batch)
            growth = resident_bytes() - before
        print(f"| {name} | {' | '.join(columns)} | {growth / 2**20:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="compare each rank's memory, and not times")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that runs DDP")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(int(options.serve[0]), options.serve[1])
    elif options.memory:
        compare_memory()
    else:
        compare_times(options.peer_python, options.rounds, options.steps)


if __name__ == "__main__":
    main()
