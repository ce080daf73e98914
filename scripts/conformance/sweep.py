"""Checks each op or module in a process of its own, and keeps the verdicts, so that a sweep can be resumed."""

import contextlib
import functools
import gc
import io
import json
import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from conformance.checks import Outcome, Settings, check_inference, check_training, is_core
from conformance.dynamic import check_dynamic
from conformance.subjects import Module, Subject, subjects

SECONDS_PER_CHECK = 300


@dataclass(frozen=True)
class Verdict:
    name: str
    group: str  # core, other or module
    inference: Outcome
    training: Outcome

    @property
    def has_failed(self) -> bool:
        """Only inference may refuse: whatever runs must also train."""
        return self.inference.status in ("wrong", "crash") or self.training.status in ("wrong", "crash", "refused")


def sweep(chosen: Sequence[Subject], settings: Settings, record: Path | None) -> Iterator[Verdict]:
    """`record` has a line for each verdict. Those in it that had the same settings and did not fail are reused."""
    earlier = _read(record, settings) if record and record.exists() else {}
    # The first check loads much that the forks can then share.
    _quietly(functools.partial(_judge, subjects(["add"], "float32")[0], Settings(1, 0, "float32", False, False)))
    gc.freeze()  # a collection in a fork would copy all of it
    for subject in chosen:
        verdict = earlier.get(subject.name)
        if verdict is None or verdict.has_failed:
            verdict = _isolated(subject, settings)
            if record:
                with record.open("a") as file:
                    print(json.dumps({"settings": asdict(settings), **asdict(verdict)}), file=file)
        yield verdict


def _read(record: Path, settings: Settings) -> dict[str, Verdict]:
    lines = map(json.loads, record.read_text().splitlines())
    return {
        x["name"]: Verdict(x["name"], x["group"], Outcome(**x["inference"]), Outcome(**x["training"]))
        for x in lines
        if x["settings"] == asdict(settings)
    }


def _judge(subject: Subject, settings: Settings) -> Verdict:
    group = "module" if isinstance(subject, Module) else "core" if is_core(subject, settings) else "other"
    inference = check_dynamic(subject, settings, False) if settings.dynamic else check_inference(subject, settings)
    if inference.status != "passed":
        return Verdict(subject.name, group, inference, Outcome("untested"))
    training = check_dynamic(subject, settings, True) if settings.dynamic else check_training(subject, settings)
    return Verdict(subject.name, group, inference, training)


def _isolated(subject: Subject, settings: Settings) -> Verdict:
    """Survives a check that aborts or hangs."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=lambda: sender.send(_quietly(lambda: _judge(subject, settings))))
    child.start()
    sender.close()
    try:
        if receiver.poll(SECONDS_PER_CHECK):
            return receiver.recv()
        cause = "timed out"
    except EOFError:
        child.join()
        cause = f"the process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()
    group = "module" if isinstance(subject, Module) else "other"
    return Verdict(subject.name, group, Outcome("crash", cause), Outcome("untested"))


def _quietly(task: Callable[[], Any]) -> Any:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        return task()
