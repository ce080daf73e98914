"""What a model costs besides its arithmetic: a tiny call, a cold start, memory, and compiling.

Each figure comes from a fresh process, which runs one function of this file. Those import only what a user would.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7


def export_for_placedc(folder):
    import compileall

    import placedc as pc

    compileall.compile_dir(Path(pc.__file__).parent, quiet=1)  # as pip did for the peers; a checkout may have none
    for name, (model, inputs) in _models(folder).items():
        pc.compile(model, inputs).save(f"{folder}/{name}.plan")


def export_for_peers(folder):
    import torch

    for name, (model, inputs) in _models(folder).items():
        torch.onnx.export(model, inputs, f"{folder}/{name}.onnx", dynamo=True, optimize=True, verbose=False)


def _models(folder):
    import numpy as np
    import torch
    from workloads import WORKLOADS

    mlp = torch.nn.Sequential(torch.nn.Linear(10, 8), torch.nn.ReLU(), torch.nn.Linear(8, 10)).eval()
    minilm = WORKLOADS["minilm-1x32"]
    models = {"mlp": (mlp, (torch.randn(16, 10),)), "minilm": (minilm.model(), minilm.inputs())}
    for name, (_, inputs) in models.items():
        np.savez(f"{folder}/{name}.npz", *(tensor.numpy() for tensor in inputs))
    return models


def _load(engine, stem):
    import numpy as np

    inputs = list(np.load(f"{stem}.npz").values())
    if engine == "placedc":
        import placedc

        run = placedc.load(f"{stem}.plan")
        return lambda: run(*inputs)
    if engine == "onnx-runtime":
        import onnxruntime

        session = onnxruntime.InferenceSession(f"{stem}.onnx", providers=["CPUExecutionProvider"])
        feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)
    if engine == "openvino":
        import openvino

        model = openvino.Core().compile_model(f"{stem}.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        request = model.create_infer_request()
        return lambda: request.infer(inputs)
    return lambda: None


def first_result(engine, folder):
    _load(engine, f"{folder}/minilm")()
    status = Path("/proc/self/status").read_text()
    print(int(status.partition("VmHWM:")[2].split()[0]) / 1024)


def tiny_call(engine, folder):
    import timeit

    print(statistics.median(timeit.repeat(_load(engine, f"{folder}/mlp"), number=1000, repeat=21)) * 1000)


def compile_bert(engine, folder):
    import torch
    from workloads import WORKLOADS

    bert = WORKLOADS["bert-1x128"]
    model, inputs, start = bert.model(), bert.inputs(), time.perf_counter()
    if engine == "placedc":
        import placedc as pc

        pc.compile(model, inputs, placement="cpu:0,1", sbp=bert.splits).save(f"{folder}/bert.plan")
    else:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/cache"
        with torch.no_grad():
            program, settings = torch.export.export(model, inputs), {"freezing": True}
            torch._inductor.aoti_compile_and_package(
                program, package_path=f"{folder}/bert.pt2", inductor_configs=settings
            )
    print(time.perf_counter() - start)


def compile_ten_times_the_layers(engine, folder):
    import torch

    import placedc as pc

    seconds = []
    for count in (1, 4, 40):  # the first pays for the imports
        layers = (torch.nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(count))
        model, start = torch.nn.Sequential(*layers).eval(), time.perf_counter()
        pc.compile(model, (torch.randn(2, 16, 64),))
        seconds.append(time.perf_counter() - start)
    print(seconds[2] / seconds[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    peer_python = parser.parse_args().peer_python
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment["OPENVINO_TELEMETRY_OPTOUT"] = "1"

    def run(function, engine, *arguments):
        """The last number that the function prints, and the process's seconds."""
        python = sys.executable if engine in ("placedc", "Python and NumPy alone") else peer_python
        code = f"import sys, overheads; overheads.{function.__name__}(*sys.argv[1:])"
        start = time.perf_counter()
        output = subprocess.check_output([python, "-c", code, *arguments], cwd=Path(__file__).parent, env=environment)
        return float(output.split()[-1]) if len(arguments) > 1 else None, time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        run(export_for_placedc, "placedc", folder)
        run(export_for_peers, "peers", folder)
        engines = ["placedc", "onnx-runtime", "openvino", "Python and NumPy alone"]
        rounds = [
            {x: (run(tiny_call, x, x, folder)[0], *run(first_result, x, x, folder)) for x in engines}
            for _ in range(ROUNDS)
        ]
        print("| | a call of a 10-8-10 MLP, us | MiniLM, process start to first result, s | its peak memory, MiB |")
        print("| --- | --- | --- | --- |")
        for engine in engines:
            call, memory, start = (
                statistics.median(column) for column in zip(*(each[engine] for each in rounds), strict=True)
            )
            print(f"| {engine} | {call:.1f} | {start:.2f} | {memory:.0f} |")
        ours, theirs = (run(compile_bert, x, x, folder)[0] for x in ("placedc", "aot-inductor"))
        growth = run(compile_ten_times_the_layers, "placedc", "placedc", folder)[0]
        print(f"\nMiniLM's plan file is {Path(folder, 'minilm.plan').stat().st_size / 2**20:.0f} MiB.")
        print(f"Compiling BERT-base from the module to a file takes {ours:.1f} s; AOTInductor takes {theirs:.1f} s.")
        print(f"Forty transformer layers take {growth:.1f} times as long to compile as four.")


if __name__ == "__main__":
    main()
