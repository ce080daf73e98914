"""Runs PyTorch's own tests of ops and modules (OpInfo and ModuleInfo) through placedc, in inference and in training.

    python scripts/opinfo.py --write docs/ops.md      all of them, whole and split over three ranks
    python scripts/opinfo.py 'nn.functional.conv*'    some of them
    python scripts/opinfo.py nn.LSTM --interpret      the front end alone, in the reference interpreter
    python scripts/opinfo.py --dynamic --draw 50      50 of them, with sizes that vary from call to call

It fails if a result or a gradient is wrong, if anything crashes, or if what runs in inference does not train.
"""

import argparse
import logging
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "test" / "py"))

import torch
from conformance.checks import Settings
from conformance.page import page, summary
from conformance.subjects import subjects
from conformance.sweep import sweep

from placedc import dtypes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("globs", nargs="*", default=["*"], help="names of ops and modules; all by default")
    parser.add_argument("--samples", type=int, default=4, help="how many to take of each")
    parser.add_argument("--splits", type=int, default=8, help="the most dimensions along which to split a sample")
    parser.add_argument("--dtype", choices=dtypes.NAMES, default="float32")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep the verdicts here, and resume from them")
    parser.add_argument("--rounded", action="store_true", help="round the inputs, to reach ties and kinks")
    parser.add_argument("--dynamic", action="store_true", help="compile for sizes that vary, and call with several")
    parser.add_argument("--draw", type=int, metavar="N", help="take only so many ops and modules, at random")
    parser.add_argument("--seed", type=int, default=0, help="for --draw")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--interpret", action="store_true", help="import and interpret, without compiling or splitting")
    mode.add_argument("--write", type=Path, metavar="FILE", help="write the page of supported ops")
    options = parser.parse_args()
    if not (chosen := subjects(options.globs, options.dtype)):
        parser.error(f"no op or module matches {' '.join(options.globs)}")
    if options.draw:
        chosen = random.Random(options.seed).sample(chosen, min(options.draw, len(chosen)))
    logging.disable(logging.CRITICAL)
    # A pool of threads would not survive the forks.
    torch.set_num_threads(1)
    # Nor would autograd's. Started after a trace, it has a thread for the GPU that fake tensors pretend to have.
    torch.ones((), requires_grad=True).backward()
    settings = Settings(
        options.samples, options.splits, options.dtype, options.rounded, options.interpret, options.dynamic
    )
    verdicts = []
    for verdict in sweep(chosen, settings, options.record):
        verdicts.append(verdict)
        inference, training = verdict.inference, verdict.training
        print(f"{verdict.name}: inference {inference.status}, training {training.status}", flush=True)
        for detail in filter(None, dict.fromkeys([inference.detail, training.detail])):
            print("   ", detail, flush=True)
    print(summary(verdicts))
    if options.write:
        options.write.write_text(page(verdicts, settings))
    return any(verdict.has_failed for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
