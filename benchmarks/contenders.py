"""Each way to run a workload on two cores, set up as its makers advise. Each gives a function of no arguments."""

import fnmatch
import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

CORES = 2
MICROBATCHES = 8


class Job(NamedTuple):
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    splits: dict[str, str]
    folder: Path  # shared by the contender's processes
    rank: int
    built: Path  # for the peers' exports, which take minutes; one that is there already is used again
    dynamic_shapes: object = None

    @property
    def arrays(self):
        return [tensor.numpy() for tensor in self.inputs]


def _load(job, **options):
    import placedc as pc

    if not (path := job.folder / "model.plan").exists():
        pc.compile(job.model, job.inputs, dynamic_shapes=job.dynamic_shapes, **options).save(path)
    return pc.load(path, threads=CORES)


def _placedc(job, **options):
    run, example = _load(job, **options), job.arrays
    return lambda arrays=example: run(*arrays)


def placedc_one_rank(job):
    return _placedc(job)


def placedc_bf16(job):
    return _placedc(job, precision="bf16")


def placedc_tensor_parallel(job):
    return _placedc(job, placement="cpu:0,1", sbp=job.splits)


def placedc_data_parallel(job):
    return _placedc(job, placement="cpu:0,1", sbp={"input_ids": "S(0)", "attention_mask": "S(0)"})


class PlacedcPipeline:
    """A stage on each core, cut by the compiler."""

    def __init__(self, job):
        self.run = _load(job, stages=[f"cpu:{rank}" for rank in range(CORES)], microbatches=MICROBATCHES)
        self.arrays = job.arrays

    def __call__(self):
        return self.run(*self.arrays)

    def remark(self) -> str:
        from placedc.cli.profile import busy_and_whole

        (entry,) = self.run.entries
        calls = [self.run.record(entry, *self.arrays) for _ in range(7)]
        spans = [[busy_and_whole(call, worker) for call in calls] for worker in range(CORES)]
        idle = [statistics.median(1 - busy / whole for busy, whole in stage) for stage in spans]
        least = (CORES - 1) / (MICROBATCHES + CORES - 1)
        stages = ", ".join(f"{share:.1%}" for share in idle)
        return f"idle {statistics.mean(idle):.1%} of the time (by stage: {stages}); (p-1)/(m+p-1) is {least:.1%}"


def eager(job):
    return lambda: job.model(*job.inputs)


def _onnx_file(job) -> str:
    path = job.built / "model.onnx"
    if not path.exists():
        options = {"dynamo": True, "optimize": True, "verbose": False, "dynamic_shapes": job.dynamic_shapes}
        torch.onnx.export(job.model, job.inputs, path, **options)
    return str(path)


def _dynamic_int8(job) -> str:
    import onnx
    from onnxruntime import quantization

    path = job.built / "dynamic-int8.onnx"
    if not path.exists():
        model = onnx.load(_onnx_file(job))
        del model.graph.value_info[:]  # the exporter's shapes contradict the quantiser's
        quantization.quantize_dynamic(model, path)
    return str(path)


def _calibrated_int8(job) -> str:
    """NNCF calibrates on the very input that is timed."""
    import nncf
    import openvino

    path = job.built / "calibrated-int8.xml"
    if not path.exists():
        kind = nncf.ModelType.TRANSFORMER if job.dynamic_shapes else None
        samples = nncf.Dataset([tuple(job.arrays)])
        model = nncf.quantize(openvino.Core().read_model(_onnx_file(job)), samples, model_type=kind, subset_size=1)
        openvino.save_model(model, path, compress_to_fp16=False)
    return str(path)


def onnx_runtime(job, file=_onnx_file):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(file(job), options, providers=["CPUExecutionProvider"])
    names, example = [port.name for port in session.get_inputs()], job.arrays
    return lambda arrays=example: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(job, precision="f32", file=_onnx_file):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": CORES, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(file(job), "CPU", settings).create_infer_request()
    example = job.arrays
    return lambda arrays=example: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def aot_inductor(job, name="whole"):
    path = job.built / f"{name}.pt2"
    if not path.exists():
        program = torch.export.export(job.model, job.inputs)
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})
    compiled = torch._inductor.aoti_load_package(str(path))
    return lambda: compiled(*job.inputs)


def _join_group(job):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{job.folder}/store", rank=job.rank, world_size=CORES)


def _as_dtensors(job):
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
    return parallelize_module(job.model, init_device_mesh("cpu", (CORES,)), plan)


def dtensor_compiled(job):
    compiled = torch.compile(_as_dtensors(job))
    return lambda: compiled(*job.inputs)


def dtensor_aot_inductor(job):
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    torch.utils._pytree.register_constant(DTensorSpec)
    return aot_inductor(job._replace(model=_as_dtensors(job)), f"rank{job.rank}")


def torch_pipelining(job):
    """GPipe, cut in the middle of the model's list of layers. Only the last rank has a result."""
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

    _join_group(job)
    lists = {name: len(x) for name, x in job.model.named_modules() if isinstance(x, torch.nn.ModuleList)}
    layers = max(lists, key=lists.get)
    cuts = {f"{layers}.{lists[layers] * stage // CORES}": SplitPoint.BEGINNING for stage in range(1, CORES)}
    pipe = pipeline(job.model, tuple(x.chunk(MICROBATCHES)[0] for x in job.inputs), split_spec=cuts)
    schedule = ScheduleGPipe(pipe.build_stage(job.rank, torch.device("cpu")), MICROBATCHES)
    return lambda: schedule.eval(*(job.inputs if job.rank == 0 else ()))


def requests(prepare, one_by_one=False, **options):
    """For a workload of padded requests: a call for each, or for each text without its padding."""

    def prepared(job):
        sizes = [{0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}] * 2
        engine = prepare(job._replace(model=job.model.embedder, inputs=job.inputs[-1], dynamic_shapes=sizes), **options)
        calls = [[ids.numpy(), mask.numpy()] for ids, mask in job.inputs]
        if one_by_one:
            calls = [[x[None, : row[1].sum()] for x in row] for call in calls for row in zip(*call, strict=True)]
        return lambda: np.concatenate([engine(call).copy() for call in calls])

    return prepared


class Contender(NamedTuple):
    prepare: Callable[[Job], Callable[[], object]]
    processes: int = 1
    tolerance: float = 1e-4  # of the error over eager PyTorch's largest value


CONTENDERS = {
    "placedc-1-rank": Contender(placedc_one_rank),
    "placedc-tensor-parallel": Contender(placedc_tensor_parallel),
    "placedc-data-parallel": Contender(placedc_data_parallel),
    "placedc-pipeline": Contender(PlacedcPipeline),
    "placedc-bf16": Contender(placedc_bf16, tolerance=0.1),
    "openvino-bf16": Contender(functools.partial(openvino, precision="bf16"), tolerance=0.1),
    "placedc-w8a8": Contender(functools.partial(_placedc, precision="w8a8"), tolerance=0.2),
    "openvino-int8": Contender(functools.partial(openvino, file=_calibrated_int8), tolerance=1),
    "openvino-int8-bf16": Contender(functools.partial(openvino, precision="bf16", file=_calibrated_int8), tolerance=1),
    "dtensor-aot-inductor": Contender(dtensor_aot_inductor, CORES),
    "eager": Contender(eager),
    "onnx-runtime": Contender(onnx_runtime),
    "openvino": Contender(openvino),
    "aot-inductor": Contender(aot_inductor),
    "dtensor-compiled": Contender(dtensor_compiled, CORES),
    "torch-pipelining": Contender(torch_pipelining, CORES),
    "placedc-padded": Contender(requests(_placedc, padding="attention_mask")),
    "placedc-padded-bf16": Contender(requests(_placedc, padding="attention_mask", precision="bf16"), tolerance=0.1),
    "placedc-padded-w8a8": Contender(requests(_placedc, padding="attention_mask", precision="w8a8"), tolerance=0.2),
    "onnx-runtime-each-text-int8": Contender(requests(onnx_runtime, True, file=_dynamic_int8), tolerance=1),
    "openvino-each-text-int8": Contender(requests(openvino, True, file=_calibrated_int8), tolerance=1),
    "onnx-runtime-padded": Contender(requests(onnx_runtime)),
    "onnx-runtime-each-text": Contender(requests(onnx_runtime, one_by_one=True)),
    "openvino-padded": Contender(requests(openvino)),
    "openvino-each-text": Contender(requests(openvino, one_by_one=True)),
    "openvino-padded-bf16": Contender(requests(openvino, precision="bf16"), tolerance=0.1),
    "openvino-each-text-bf16": Contender(requests(openvino, one_by_one=True, precision="bf16"), tolerance=0.1),
}
