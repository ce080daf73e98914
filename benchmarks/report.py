"""Runs the benchmarks one after another, and writes what they print into docs/performance.md.

Each has a section there between `<!-- name -->` and `<!-- end -->`. Nothing else should be running.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def sections(peer_python: str, keep: str | None) -> dict[str, tuple[list[str], dict[str, str]]]:
    """By name, a command and what it adds to the environment."""

    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, str(HERE / name), *arguments]

    peers, mpiexec = ["--peer-python", peer_python], str(Path(sys.executable).with_name("mpiexec"))
    return {
        "models": (script("against_peers.py", *peers, *(["--keep", keep] if keep else [])), {}),
        "overheads": (script("overheads.py", *peers), {}),
        "dynamic-sizes": (script("dynamic_sizes.py"), {}),
        "sweep": (script("sweep.py"), {}),
        "sweep-avx2": (script("sweep.py", "--cpu", "x86-64-v3"), AVX2),
        "sweep-command-line": (script("sweep.py", "--command-line"), {}),
        "pipeline": (script("against_peers.py", *peers, "--workloads", "bert-8x128", "--rounds", "3"), {}),
        "mixed": (script("against_peers.py", *peers, "--workloads", "minilm-mixed", "--rounds", "3"), {}),
        "mpi": ([mpiexec, "-n", "2", *script("mpi.py", "--workloads", "bert-1x128", "--rounds", "5")], {}),
        "large-compile": (script("large_compile.py", "--meshes", "4x2x8"), {}),
        "training": (script("training.py", *peers), {}),
        "training-memory": (script("training.py", "--memory"), {}),
        "auto-layout": (script("auto_layout.py", "measured"), {}),
        "search-8b": (script("auto_layout.py", "8b"), {}),
        "search-70b": (script("auto_layout.py", "70b"), {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SECTION")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--keep", help="a folder for the peers' exports")
    arguments = parser.parse_args()
    available = sections(os.path.abspath(arguments.peer_python), arguments.keep)
    if unknown := set(arguments.only) - set(available):
        parser.error(f"no section {', '.join(unknown)}: choose from {', '.join(available)}")
    for name in arguments.only or available:
        command, environment = available[name]
        printed = subprocess.check_output(command, env=os.environ | environment, text=True).strip()
        print(printed, flush=True)
        before, rest = PAGE.read_text().split(f"<!-- {name} -->")
        PAGE.write_text(f"{before}<!-- {name} -->\n{printed}\n{rest[re.search('<!-- end -->', rest).start() :]}")
        if name == "models":
            chart = [arguments.peer_python, str(HERE / "chart.py"), str(PAGE.with_suffix(".svg"))]
            subprocess.run(chart, input=printed, text=True, check=True)


if __name__ == "__main__":
    main()
