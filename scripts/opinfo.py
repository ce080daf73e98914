"""Runs PyTorch's own tests of ops and modules (OpInfo and ModuleInfo) through placedc, in inference and in training.

    python scripts/opinfo.py --write docs/ops.md      all of them, whole and split over three ranks
    python scripts/opinfo.py 'nn.functional.conv*'    some of them
    python scripts/opinfo.py nn.LSTM --interpret      the front end alone, in the reference interpreter

It fails if a result or a gradient is wrong, if anything crashes, or if what runs in inference does not train.
"""

import argparse
import logging
import sys
from pathlib import Path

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
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--interpret", action="store_true", help="import and interpret, without compiling or splitting")
    mode.add_argument("--write", type=Path, metavar="FILE", help="write the page of supported ops")
    options = parser.parse_args()
    if not (chosen := subjects(options.globs, options.dtype)):
        parser.error(f"no op or module matches {' '.join(options.globs)}")
    logging.disable(logging.CRITICAL)
    # A pool of threads would not survive the forks.
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    settings = Settings(options.samples, options.splits, options.dtype, options.rounded, options.interpret)
    verdicts = []
    for verdict in sweep(chosen, settings, options.record):
        verdicts.append(verdict)
        inference, training = verdict.inference, verdict.training
        print(f"{verdict.name}: inference {inference.status}, training {training.status}", flush=True)
        if detail := inference.detail or training.detail:
            print("   ", detail, flush=True)
    print(summary(verdicts))
    if options.write:
        options.write.write_text(page(verdicts, settings))
    return any(verdict.has_failed for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
