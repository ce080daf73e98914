"""One process of one contender. It gets ready, reports, and then times as many calls as each line of input asks for."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from contenders import CONTENDERS, CORES, Job
from workloads import WORKLOADS


def norm(x: np.ndarray) -> np.ndarray:
    return np.linalg.norm(x, axis=-1)


def main(contender: str, workload: str, folder: str, built: str, rank: str) -> None:
    # Libraries print what they like, so replies go to the real standard output and all else to standard error.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(CORES)
    torch.set_grad_enabled(False)
    chosen = WORKLOADS[workload]
    job = Job(chosen.model(), chosen.inputs(), chosen.splits, Path(folder), int(rank), Path(built))
    if not (saved := job.built / f"expected-{rank}.npy").exists():
        np.save(saved, job.model(*job.inputs).numpy())
    expected = np.load(saved)

    start = time.perf_counter()
    call = CONTENDERS[contender].prepare(job)
    result = call()
    seconds = time.perf_counter() - start
    error = None if result is None else float(np.abs(np.asarray(result) - expected).max() / np.abs(expected).max())
    distance = None if result is None else float(np.mean(norm(np.asarray(result) - expected) / norm(expected)))
    print(json.dumps({"setup": seconds, "error": error, "distance": distance}), file=replies)

    for line in sys.stdin:
        if line.strip() == "remark":
            print(json.dumps(call.remark() if hasattr(call, "remark") else None), file=replies)
            continue
        call()  # wakes the threads and fills the caches
        times = []
        for _ in range(int(line)):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(json.dumps(times), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
