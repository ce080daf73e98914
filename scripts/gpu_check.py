"""Checks a pack's plans against PyTorch on this machine's GPU, runs compute-sanitizer, and prints the benchmarks."""

import argparse
import copy
import shutil
import statistics
import subprocess
import sys
import time
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
if not (HERE / "site").exists():
    for wheel in HERE.glob("wheels/*.whl"):
        zipfile.ZipFile(wheel).extractall(HERE / "site")
sys.path.insert(1, str(HERE / "site"))

import torch  # noqa: E402
from gpu_cases import KERNELS, MODELS, STREAMING, TOLERANCES  # noqa: E402

import placedc as pc  # noqa: E402

SANITIZER_SECONDS = 200
CALLS = 3  # one issues the steps, one captures the graph, and one replays it
OUR_KERNELS = "regex=^(rows|matmul|attention|scan|sort|scatter)_[0-9]+$"


def error_of(got, expected):
    """Relative to the largest expected value. Integers must be equal."""
    assert got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}"
    if not expected.is_floating_point():
        return 0.0 if got.cpu().equal(expected.cpu()) else float("inf")
    difference = (got.to(expected) - expected).abs().nan_to_num(float("inf")).max()
    return (difference / expected.abs().max()).item()


def check(plan, case, device, wide=torch.float64):
    """The largest error of any call, as a share of the tolerance. The arguments are on `device`."""
    model, inputs = case.build()
    with torch.no_grad():  # on the host, because PyTorch has no integer matmul on a GPU
        expected = copy.deepcopy(model).to(wide)(*(x.to(wide) if x.is_floating_point() else x for x in inputs))
    inputs = [x.to(device) for x in inputs]
    with pc.load(plan, weights=model.state_dict()) as run:
        results = [run(*inputs) for _ in range(CALLS)]
    if isinstance(expected, torch.Tensor):
        expected, results = [expected], [[result] for result in results]
    errors = [error_of(*pair) for result in results for pair in zip(result, expected, strict=True)]
    return max(errors) / (TOLERANCES[case.dtype] * case.slack)


def check_all(cases, device, wide=torch.float64):
    passed = True
    for name, case in cases.items():
        try:
            share = check(HERE / "plans" / f"{name}.plan", case, device, wide)
            verdict = f"{'ok' if share <= 1 else 'FAILED'}, at {share:.2f} of the tolerance"
        except pc.PlacedError as error:
            verdict = f"FAILED: {error}"
        print(f"{name}, arguments on {device}: {verdict}", flush=True)
        passed &= verdict.startswith("ok")
    return passed


def start_sanitizer(tool):
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    # The runtime checks the status of every call itself, and races in cuBLASLt's kernels are not ours to find.
    scope = ["--report-api-errors", "no"] if tool == "memcheck" else ["--kernel-name", OUR_KERNELS]
    options = ["--tool", tool, "--error-exitcode", "1", *scope]
    with (HERE / f"{tool}.log").open("w") as log:
        command = [program, *options, sys.executable, __file__, "--kernels-only"]
        return program and subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)


def finish_sanitizer(tool, process, deadline):
    if process is None:
        verdict = "NOT RUN: compute-sanitizer is not on the PATH"
    else:
        try:
            verdict = f"FAILED: see {tool}.log" if process.wait(max(deadline - time.monotonic(), 0)) else "clean"
        except subprocess.TimeoutExpired:
            process.kill()
            verdict = f"NOT FINISHED in {SANITIZER_SECONDS} s"
    print(f"compute-sanitizer {tool}: {verdict}", flush=True)
    return verdict == "clean"


def milliseconds(function, *inputs):
    """The median wall time of a call and a wait for the GPU."""
    times = []
    for _ in range(60):
        began = time.perf_counter()
        function(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[10:])


def time_streaming():
    print("\n| Kernel (bf16, 2 GiB an operand) | GB/s | Of a copy's |\n| --- | --- | --- |")
    for name, case in STREAMING.items():
        inputs = [torch.randn(x.shape, dtype=x.dtype, device="cuda") for x in case.build()[1]]
        copying = 2 * inputs[0].nbytes / milliseconds(torch.empty_like(inputs[0]).copy_, inputs[0]) / 1e6
        with pc.load(HERE / "plans" / f"{name}.plan") as run:
            rate = (len(inputs) + 1) * inputs[0].nbytes / milliseconds(run, *inputs) / 1e6
        print(f"| {name} | {rate:.0f} | {rate / copying:.0%} |", flush=True)


@torch.no_grad()
def time_models():
    print("\n| Model | placedc, ms | eager, ms | torch.compile with CUDA graphs, ms |\n| --- | --- | --- | --- |")
    for name, case in MODELS.items():
        if case.dtype == torch.bfloat16:
            model, inputs = case.build()
            inputs = [x.cuda() for x in inputs]
            with pc.load(HERE / "plans" / f"{name}.plan", weights=model.state_dict()) as run:
                torch.compiler.reset()
                contenders = run, model.cuda(), torch.compile(model, mode="reduce-overhead", dynamic=False)
                print(f"| {name} | {' | '.join(f'{milliseconds(x, *inputs):.3f}' for x in contenders)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels-only", action="store_true", help="only check the kernels, with host arguments")
    if parser.parse_args().kernels_only:
        return not check_all(KERNELS, "cpu")
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU on this machine"
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    deadline = time.monotonic() + SANITIZER_SECONDS
    sanitizers = {tool: start_sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")}
    results = [check_all(KERNELS, "cpu"), check_all(KERNELS, "cuda"), check_all(MODELS, "cuda", torch.float32)]
    results += [finish_sanitizer(tool, process, deadline) for tool, process in sanitizers.items()]
    time_streaming()
    time_models()
    return 0 if all(results) else "some checks did not pass"


if __name__ == "__main__":
    sys.exit(main())
