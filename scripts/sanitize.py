"""Runs the C runtime and the generated kernels under AddressSanitizer and ThreadSanitizer, as threads and under MPI.

The runtime is built afresh from lib/Runtime with gcc, whose sanitizer libraries also serve LLVM's instrumentation of
the kernels. So a missing wait in a schedule shows as a race, as well as a fault in the executor itself.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import placedc as pc

SCRIPTS = Path(__file__).resolve().parent
MPIEXEC = Path(sys.executable).with_name("mpiexec")


class Sanitizer(NamedTuple):
    name: str
    flags: str
    library: str
    passes: str
    cpu: str
    finding: str  # what it must say of a plan that was spoilt on purpose


SANITIZERS = [
    Sanitizer("address", "address,undefined", "libasan.so", "asan", "native", "heap-buffer-overflow"),
    # It does not see vectors of more than 16 bytes.
    Sanitizer("thread", "thread", "libtsan.so", "tsan-module,function(tsan)", "x86-64-v2", "data race"),
]
# LLVM calls these in place of libc's, which gcc's library intercepts under their own names.
ALIASES = """
#include <string.h>
void *__tsan_memcpy(void *to, const void *from, size_t size) { return memcpy(to, from, size); }
void *__tsan_memmove(void *to, const void *from, size_t size) { return memmove(to, from, size); }
void *__tsan_memset(void *to, int value, size_t size) { return memset(to, value, size); }
"""


def compile_plans(sanitizer: Sanitizer, folder: Path) -> None:
    from stress_plans import write_plans

    from placedc.targets.cpu import lower

    (folder / "aliases.c").write_text(ALIASES)
    sources, runtime = [*(SCRIPTS.parent / "lib" / "Runtime").glob("*.c"), folder / "aliases.c"], folder / "runtime.so"
    flags = ["-O1", "-fPIC", f"-fsanitize={sanitizer.flags}", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, "-shared", *sources, "-o", runtime], check=True)
    passes, *others = lower._OPTIMISE
    optimise = [f"{passes},forceattrs,{sanitizer.passes}", f"-force-attribute=sanitize_{sanitizer.name}", *others]
    run_tool = lower.run_tool

    def keeping_symbols(command: list[str], given: bytes = b"") -> bytes:
        return run_tool([word for word in command if word != "-s"], given)

    with mock.patch.multiple(lower, _OPTIMISE=optimise, run_tool=keeping_symbols):
        write_plans(folder, sanitizer.cpu)


def run_job(sanitizer: Sanitizer, mode: str, plan: Path) -> subprocess.CompletedProcess[str]:
    libraries = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in (sanitizer.library, "libubsan.so")[: 1 + ("undefined" in sanitizer.flags)]
    )
    settings = [f"LD_PRELOAD={':'.join(libraries)}", "ASAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=halt_on_error=1"]
    launcher = [MPIEXEC, "-n", str(len(pc.Plan.open(plan).peak_bytes))] if mode == "processes" else []
    # The sanitizers' own memory has fixed addresses, which a random layout can get in the way of.
    command = [*launcher, "setarch", "-R", "env", *settings, sys.executable, SCRIPTS / "sanitized_job.py", mode, plan]
    # UCX, under MPICH, patches the allocator and reads other processes' memory. The sanitizers crash on both.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "UCX_TLS": "^cma", "UCX_MEM_EVENTS": "no"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def check(sanitizer: Sanitizer, folder: Path) -> bool:
    compile_plans(sanitizer, folder)
    if sanitizer.finding not in (job := run_job(sanitizer, f"spoilt-{sanitizer.name}", folder / "mesh.plan")).stderr:
        print(f"{sanitizer.name}: a fault that was put in on purpose went unseen\n{job.stderr}")
        return False
    is_clean = True
    for plan in sorted(folder.glob("*.plan")):
        for mode in ("threads", "processes"):
            job = run_job(sanitizer, mode, plan)
            print(f"{sanitizer.name}: {plan.stem} as {mode}: {job.stderr if job.returncode else 'clean'}", flush=True)
            is_clean &= not job.returncode
    return is_clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[sanitizer.name for sanitizer in SANITIZERS])
    only, is_clean = parser.parse_args().only, True
    for sanitizer in SANITIZERS:
        if only in (None, sanitizer.name):
            with tempfile.TemporaryDirectory() as folder:
                is_clean &= check(sanitizer, Path(folder))
    return int(not is_clean)


if __name__ == "__main__":
    sys.exit(main())
