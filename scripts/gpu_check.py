"""Checks a pack's plans against PyTorch on this machine's GPU, runs compute-sanitizer, and times the benchmarks."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

STARTED = time.monotonic()
HERE = Path(__file__).resolve().parent
if not (HERE / "site").exists():
    for wheel in HERE.glob("wheels/*.whl"):
        zipfile.ZipFile(wheel).extractall(HERE / "site")
sys.path.insert(1, str(HERE / "site"))

import torch  # noqa: E402
from gpu_cases import KERNELS, MODELS, STREAMING  # noqa: E402
from gpu_jobs import run_jobs  # noqa: E402
from gpu_timing import time_model, time_streaming  # noqa: E402

PARTS = ("checks", "processes", "sanitizer", "benchmarks", "peers")
TOOLS = ("memcheck", "racecheck", "synccheck")
CASES_PER_SANITIZER = 10  # it takes as long to start as to run several


def chosen(cases, globs):
    return {name: case for name, case in cases.items() if any(fnmatchcase(name, glob) for glob in globs)}


def plan_of(name):
    return HERE / "plans" / f"{name}.plan"


def describe_machine(reporter):
    reporter.say(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


def check(name, case, reporter, built=None):
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False  # for the expected values
    places = case.arguments[-1:] if case.is_large else case.arguments
    shares = {where: case.check(plan_of(name), where, built) for where in places}
    passed, errors = max(shares.values()) <= 1, ", ".join(f"{x:.2f} ({where})" for where, x in shares.items())
    reporter.say(f"{'ok' if passed else 'FAILED'}, at {errors} of the tolerance", passed)


def examine_model(name, case, parts, reporter):
    built = case.build("cuda")
    if "checks" in parts:
        check(name, case, reporter, built)
        torch.cuda.empty_cache()
    if "benchmarks" in parts:
        time_model(case, plan_of(name), built, "peers" in parts, reporter)


def sanitize(tool, names, reporter):
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # The runtime checks the status of every call itself, and races in cuBLASLt's kernels are not ours to find.
    ours = ["--kernel-name", "regex=^[a-z_]+_[0-9]+$"]
    options = [
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        *(["--report-api-errors", "no"] if tool == "memcheck" else ours),
    ]
    status = subprocess.run([program, *options, sys.executable, __file__, "--in-process", "--cases", *names]).returncode
    reporter.say(f"{'FAILED' if status else 'clean'} on {', '.join(names)}", not status)


def check_processes(names, reporter):
    program = shutil.which("mpiexec")
    if program is None:
        return reporter.say("NOT RUN: mpiexec is not on the PATH", passed=False)
    command = [program, "-n", "2", sys.executable, __file__, "--mpi", "--cases", *names]
    with tempfile.TemporaryDirectory() as home:
        user = "nobody" if os.getuid() == 0 else None  # Open MPI is not for root
        shutil.chown(home, user or os.getuid())
        status = subprocess.run(command, user=user, cwd=home, env={**os.environ, "HOME": home}).returncode
    return reporter.say(f"{'FAILED' if status else 'ok'} on {', '.join(names)}", not status)


def join_processes():
    """The options of `pc.load`. NCCL refuses two processes on one GPU, unless it takes them for two hosts."""
    from mpi4py import MPI

    if torch.cuda.device_count() == 1:
        os.environ |= {"NCCL_HOSTID": f"rank-{MPI.COMM_WORLD.rank}", "NCCL_SOCKET_IFNAME": "lo"}
    return {"comm": MPI.COMM_WORLD, "timeout": 60}


def check_in_process(cases, **options):
    """The number that fail."""
    shares = []
    for name, case in cases.items():
        shares.append(case.check(plan_of(name), **options))
        print(f"{name}: {shares[-1]:.2f} of the tolerance", flush=True)
    return sum(share > 1 for share in shares)


def jobs_for(parts, kernels, models, streaming):
    """The most telling first."""
    jobs = {"machine": describe_machine}
    if {"checks", "benchmarks"} & set(parts):
        jobs |= {name: partial(examine_model, name, case, parts) for name, case in models.items()}
    if "checks" in parts:
        jobs |= {name: partial(check, name, case) for name, case in kernels.items()}
    if "processes" in parts and (names := list(chosen(kernels, ["*-parallel"]))):
        jobs["processes"] = partial(check_processes, names)
    if "sanitizer" in parts:
        count = len(range(0, len(kernels), CASES_PER_SANITIZER))
        groups = list(enumerate(list(kernels)[first::count] for first in range(count)))
        jobs |= {f"{tool}-{number}": partial(sanitize, tool, names) for tool in TOOLS for number, names in groups}
    if "benchmarks" in parts:
        jobs |= {name: partial(time_streaming, case, plan_of(name)) for name, case in streaming.items()}
    return jobs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help="default: all that the pack has")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS, help="default: all")
    parser.add_argument("--logs", type=Path, default=Path("gpu-logs"), help="a folder for a summary and each job's log")
    parser.add_argument("--seconds", type=float, default=600, help="after which all jobs are ended (default: 600)")
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="at a time (default: one a core)"
    )
    parser.add_argument("--in-process", action="store_true", help="only check the kernels, one by one, for a debugger")
    parser.add_argument("--mpi", action="store_true", help="the same, as one of the two processes of an MPI job")
    arguments = parser.parse_args()
    kernels, models, streaming = (
        {name: case for name, case in chosen(cases, arguments.cases).items() if plan_of(name).exists()}
        for cases in (KERNELS, MODELS, STREAMING)
    )
    if not (kernels or models or streaming):
        return f"{HERE / 'plans'} has no plan for those cases: gpu_pack.py makes them"
    if arguments.in_process or arguments.mpi:
        return check_in_process(kernels, **(join_processes() if arguments.mpi else {}))
    import torch._inductor.config  # noqa: F401  # every job would take seconds to import it

    arguments.logs.mkdir(parents=True, exist_ok=True)
    jobs, failures = jobs_for(arguments.parts, kernels, models, streaming), 0
    seconds = arguments.seconds - (time.monotonic() - STARTED)
    with (arguments.logs / "summary.txt").open("w") as summary:
        for line, passed in run_jobs(jobs, arguments.logs, arguments.jobs, seconds):
            failures += not passed
            for file in (sys.stdout, summary):
                print(f"{time.monotonic() - STARTED:4.0f} s  {line}", file=file, flush=True)
    return f"{failures} did not pass: see {arguments.logs}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
