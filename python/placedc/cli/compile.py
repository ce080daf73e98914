"""Compile an exported program, or a language model, to a plan."""

import argparse
import functools
from collections.abc import Callable

import placedc
from placedc.cli.loading import add_weights_argument, is_language_model, named_number
from placedc.cli.tensor_files import require_output
from placedc.errors import CompileError
from placedc.layout import as_sbp
from placedc.plan.encoding import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a .pt2 file from torch.export.save, hf:MODEL with a hub id or a folder, or a .gguf file"
    )
    parser.add_argument("-o", "--output", required=True, metavar="PLAN", help="the file to write")
    parser.add_argument(
        "--max",
        type=named_number,
        action="append",
        default=[],
        metavar="NAME=N",
        help="the bound of a dynamic size, such as x_0=64 for dimension 0 of x (default: its max, or the example's)",
    )
    parser.add_argument("--static", action="store_true", help="fix every dynamic size at the example's")
    parser.add_argument("--placement", help="such as cpu:0,1 or cpu:0,1/2,3 (default: cpu:0)")
    parser.add_argument(
        "--sbp",
        action="append",
        default=[],
        metavar="GLOB=SBP",
        help="such as '*.fc1.weight=S(0)'; or auto, to search for the rest",
    )
    parser.add_argument("--stage", action="append", metavar="PLACEMENT", help="once for each pipeline stage, in order")
    parser.add_argument("--microbatches", type=int, default=1, metavar="N", help="slices of the batch (default: 1)")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for each rank, such as 2GiB")
    parser.add_argument("--ranks", type=int, metavar="N", help="search for the stages, meshes and microbatches too")
    parser.add_argument("--hardware", metavar="TOML", help="the cost model's figures, as from `placedc calibrate`")
    parser.add_argument("--layout", metavar="TOML", help="compile the layout in this file, without a search")
    parser.add_argument("--save-layout", metavar="TOML", help="write the plan's layout")
    parser.add_argument("--padding", metavar="INPUT", help="the mask whose zeros mark padding, which is not computed")
    parser.add_argument("--precision", choices=PRECISIONS, help="of matmuls with weights (default: the model's)")
    parser.add_argument(
        "--cache-length", type=int, metavar="N", help="for a language model, the most tokens in one text"
    )
    parser.add_argument("--text-only", action="store_true", help="for hf:MODEL, drop its encoders of images and sound")
    parser.add_argument("--cpu", default="native", help="an LLVM name such as x86-64-v3 (default: native)")
    parser.add_argument("--gpu", help="such as sm_90 or sm_80,sm_90 (default: sm_80,sm_89,sm_90,sm_100)")
    add_weights_argument(parser, "model")
    parser.add_argument("--no-weights", action="store_true", help="leave the weights out of the plan")
    parser.add_argument("--dump-ir", metavar="FOLDER", help="write the IR after every pass")


def main(arguments: argparse.Namespace) -> int:
    require_output(arguments.output, arguments.model, arguments.layout, arguments.hardware, arguments.weights)
    if arguments.save_layout:
        require_output(arguments.save_layout, arguments.model, arguments.output, arguments.hardware)
    plan = _compiler(arguments)(
        placement=arguments.placement,
        stages=arguments.stage,
        microbatches=arguments.microbatches,
        memory_limit=arguments.memory_limit,
        precision=arguments.precision,
        sbp=_globs([option for option in arguments.sbp if option != "auto"]),
        auto="auto" in arguments.sbp,
        ranks=arguments.ranks,
        hardware=arguments.hardware,
        layout=arguments.layout,
        cpu=arguments.cpu,
        gpu=arguments.gpu,
        weights=arguments.weights,
        dump_ir=arguments.dump_ir,
    )
    plan.save(arguments.output, weights=not arguments.no_weights)
    if arguments.save_layout:
        plan.save_layout(arguments.save_layout)
    return 0


def _compiler(arguments: argparse.Namespace) -> Callable[..., placedc.Plan]:
    if is_language_model(arguments.model):
        if arguments.max or arguments.static or arguments.padding:
            raise CompileError("--max, --static and --padding are only for a .pt2 file")
        options = {"cache_length": arguments.cache_length, "text_only": arguments.text_only}
        return functools.partial(placedc.compile_generator, arguments.model.removeprefix("hf:"), **options)
    if arguments.cache_length is not None or arguments.text_only:
        raise CompileError("--cache-length and --text-only are only for hf:MODEL and .gguf files")
    if arguments.max and arguments.static:
        raise CompileError("give either --max or --static, not both")
    bounds, dynamic_shapes = dict(arguments.max), dict[str, object]() if arguments.static else None
    return functools.partial(
        placedc.compile, arguments.model, dynamic_shapes=dynamic_shapes, max_sizes=bounds, padding=arguments.padding
    )


def _globs(options: list[str]) -> dict[str, object]:
    globs: dict[str, object] = {}
    for option in options:
        glob, equals, text = (part.strip() for part in option.partition("="))
        if not equals:
            raise CompileError(f"--sbp takes GLOB=SBP, such as '*.weight=S(0)', or auto, not {option!r}")
        if globs.setdefault(glob, as_sbp(text)) != as_sbp(text):
            raise CompileError(f"--sbp gives {glob!r} two different SBPs")
    return globs
