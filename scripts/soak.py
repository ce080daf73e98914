"""Loads, calls and closes plans for a long time, and fails if the process grows in memory, threads or open files."""

import argparse
import gc
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from stress import cases_in

import placedc as pc

# Between the medians of the second and of the last quarter of the run. The first is for the allocator to settle.
ALLOWED_GROWTH = {"resident KiB": 2048, "Python blocks": 1000, "mappings": 8, "threads": 0, "open files": 0}


def measure() -> list[int]:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    mappings = Path("/proc/self/maps").read_text().count("\n")
    threads, files = (len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd"))
    return [pages * os.sysconf("SC_PAGE_SIZE") // 1024, sys.getallocatedblocks(), mappings, threads, files]


def soak(folder: Path, seconds: float, load: float) -> bool:
    cases, start = cases_in(folder), time.monotonic()
    lasting = [pc.load(case.path) for case in cases]
    samples = []  # as text, so that keeping one costs a single block
    for number in itertools.count():
        for case, run in zip(cases, lasting, strict=True):
            case.call_from_threads(run)
            case.live(threads=1 + number % 8, closes=number % 3 > 0)
            time.sleep(max(0, time.process_time() / load - (time.monotonic() - start)))
        samples.append(" ".join(map(str, measure())))
        if time.monotonic() - start > seconds and len(samples) >= 8:
            break
    print(f"{len(samples)} rounds over {len(cases)} plans in {time.monotonic() - start:.0f} s")
    quarter, is_flat = len(samples) // 4, True
    columns = zip(*(map(int, sample.split()) for sample in samples), strict=True)
    for (name, allowed), values in zip(ALLOWED_GROWTH.items(), columns, strict=True):
        early, late = statistics.median_low(values[quarter : 2 * quarter]), statistics.median_low(values[-quarter:])
        is_flat &= late - early <= allowed
        print(f"{name}: {early} -> {late}{'' if late - early <= allowed else ', which is growth'}")
    return is_flat


def compile_plans(folder: Path) -> None:
    from stress_plans import write_plans

    write_plans(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--load", type=float, default=1, help="the most cores to use on average (default: 1)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Elsewhere, so that the compiler's memory and threads hide nothing.
        compiler = multiprocessing.get_context("fork").Process(target=compile_plans, args=(Path(folder),))
        compiler.start()
        compiler.join()
        return compiler.exitcode or int(not soak(Path(folder), arguments.minutes * 60, arguments.load))


if __name__ == "__main__":
    sys.exit(main())
