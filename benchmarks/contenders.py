"""Each way to run a workload on two cores in fp32, set up as its makers advise. Each gives a function of no arguments."""

import fnmatch
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

CORES = 2


class Job(NamedTuple):
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    splits: dict[str, str]
    folder: Path  # shared by the contender's processes
    rank: int

    @property
    def arrays(self):
        return [tensor.numpy() for tensor in self.inputs]


def _placedc(job, **options):
    import placedc as pc

    pc.compile(job.model, job.inputs, **options).save(job.folder / "model.plan")
    run, arrays = pc.load(job.folder / "model.plan", threads=CORES), job.arrays
    return lambda: run(*arrays)


def placedc_one_rank(job):
    return _placedc(job)


def placedc_tensor_parallel(job):
    return _placedc(job, placement="cpu:0,1", sbp=job.splits)


def placedc_data_parallel(job):
    return _placedc(job, placement="cpu:0,1", sbp={"input_ids": "S(0)", "attention_mask": "S(0)"})


def eager(job):
    return lambda: job.model(*job.inputs)


def _onnx_file(job) -> str:
    path = str(job.folder / "model.onnx")
    torch.onnx.export(job.model, job.inputs, path, dynamo=True, optimize=True, verbose=False)
    return path


def onnx_runtime(job):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(_onnx_file(job), options, providers=["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), job.arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(job):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(_onnx_file(job), "CPU", settings).create_infer_request()
    arrays = job.arrays
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def aot_inductor(job):
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(job.model, job.inputs),
        package_path=str(job.folder / f"rank{job.rank}.pt2"),
        inductor_configs={"freezing": True},
    )
    compiled = torch._inductor.aoti_load_package(path)
    return lambda: compiled(*job.inputs)


def _join_group(job):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{job.folder}/store", rank=job.rank, world_size=CORES)


def dtensor_compiled(job):
    """The same splits as ours, on models whose matmuls are nn.Linear."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    _join_group(job)
    styles = {"S(0)": ColwiseParallel, "S(1)": RowwiseParallel}
    plan = {
        name: styles[sbp]()
        for name, module in job.model.named_modules()
        for glob, sbp in job.splits.items()
        if isinstance(module, torch.nn.Linear) and fnmatch.fnmatchcase(f"{name}.weight", glob)
    }
    compiled = torch.compile(parallelize_module(job.model, init_device_mesh("cpu", (CORES,)), plan))
    return lambda: compiled(*job.inputs)


class Contender(NamedTuple):
    prepare: Callable[[Job], Callable[[], object]]
    processes: int = 1


CONTENDERS = {
    "placedc-1-rank": Contender(placedc_one_rank),
    "placedc-tensor-parallel": Contender(placedc_tensor_parallel),
    "placedc-data-parallel": Contender(placedc_data_parallel),
    "eager": Contender(eager),
    "onnx-runtime": Contender(onnx_runtime),
    "openvino": Contender(openvino),
    "aot-inductor": Contender(aot_inductor),
    "dtensor-compiled": Contender(dtensor_compiled, CORES),
}
