"""Compares the runtime's ctypes declarations and constants with NVIDIA's headers, by asking a C++ compiler."""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from placedc.runtime.transports.cuda import blas, driver, nccl

# For each header: its module, the prefixes of its constants, and its structures.
HEADERS = {
    "cuda.h": (
        driver,
        ("CU_", "CUDA_"),
        {"CUlaunchConfig": driver.LaunchConfig, "CUlaunchAttribute": driver.LaunchAttribute},
    ),
    "cublasLt.h": (blas, ("CUDA_", "CUBLAS"), {"cublasLtMatmulHeuristicResult_t": blas.HeuristicResult}),
    "nccl.h": (nccl, ("NCCL_", "nccl"), {"ncclUniqueId": nccl.UniqueId}),
}
# A type's code is its size, plus 1000 for a pointer. A pointer that ctypes knows the target of must agree on its size.
PRELUDE = """
#include <cstddef>
#include <tuple>
template <class R, class... A> std::tuple<R, A...> signature(R (*)(A...));
#define TYPES(f) decltype(signature(f))
#define PART(f, i) std::tuple_element_t<i, TYPES(f)>
#define CODE(T) (sizeof(T) + 1000 * std::is_pointer_v<T>)
"""


def assertions(header):
    module, prefixes, structures = HEADERS[header]
    for name, value in vars(module).items():
        if name.startswith(prefixes):
            yield f"{name} == {value}"
    for name, structure in structures.items():
        yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
        for field, _ in structure._fields_:
            yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
    for symbol, parameters in module.DECLARATIONS.items():
        yield f"std::tuple_size_v<TYPES({symbol})> == {len(parameters) + 1}"
        for number, kind in enumerate((ctypes.c_int, *parameters)):
            is_typed = hasattr(kind, "contents")
            is_pointer = is_typed or kind in (ctypes.c_void_p, ctypes.c_char_p)
            yield f"CODE(PART({symbol}, {number})) == {ctypes.sizeof(kind) + 1000 * is_pointer}"
            if is_typed:
                yield f"sizeof(std::remove_pointer_t<PART({symbol}, {number})>) == {ctypes.sizeof(kind._type_)}"


def mismatches(header, folders):
    """What the compiler objects to. A name that the header maps to a later version is an error too."""
    lines = [f"#include <{header}>", PRELUDE, *(f"static_assert({claim});" for claim in assertions(header))]
    for symbol in HEADERS[header][0].DECLARATIONS:
        lines += [f"#ifdef {symbol}", f"#error {symbol} stands for another symbol", "#endif"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "check.cpp")
        source.write_text("\n".join(lines) + "\n")
        command = ["c++", "-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in folders), source]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    return finished.stderr if finished.returncode else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", help="in which to look for cuda.h, cublasLt.h and nccl.h")
    problems = {header: mismatches(header, parser.parse_args().folders) for header in HEADERS}
    for header, problem in problems.items():
        print(f"{header}: {problem or 'agrees'}")
    return any(problems.values())


if __name__ == "__main__":
    sys.exit(main())
