"""Writes docs/ops.md from the verdicts of a sweep."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from conformance.checks import TOLERANCE, Outcome, Settings
from conformance.subjects import Module, subjects
from conformance.sweep import Verdict

_GROUPS = {"core": "Ops made of Core ATen", "other": "Other ops", "module": "Modules of `torch.nn`"}


def summary(verdicts: Sequence[Verdict]) -> str:
    rows = ["| | In | Tested | Pass | Refused | Wrong | Crash |", "| --- " * 7 + "|"]
    for group, title in _GROUPS.items():
        members = [verdict for verdict in verdicts if verdict.group == group]
        rows.append(_row(title, "inference", [verdict.inference for verdict in members]))
        rows.append(_row("", "training", [verdict.training for verdict in members]))
    return "\n".join(rows)


def _row(title: str, mode: str, outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(outcome.status for outcome in outcomes)
    tested = len(outcomes) - counts["untested"]
    passed = f"{counts['passed']} ({counts['passed'] / max(tested, 1):.0%})"
    return f"| {title} | {mode} | {tested} | {passed} | {counts['refused']} | {counts['wrong']} | {counts['crash']} |"


def page(verdicts: Sequence[Verdict], settings: Settings) -> str:
    def listed(condition: Callable[[Verdict], bool]) -> str:
        return ", ".join(f"`{verdict.name}`" for verdict in verdicts if condition(verdict)) or "None."

    refused = collections.defaultdict(list)
    for verdict in verdicts:
        if verdict.inference.status == "refused":
            refused[verdict.inference.detail].append(f"`{verdict.name}`")
    everything, judged = subjects(["*"], settings.dtype), {verdict.name for verdict in verdicts}
    modules = sum(isinstance(subject, Module) for subject in everything)
    left_out = ", ".join(f"`{subject.name}`" for subject in everything if subject.name not in judged)
    template = Path(__file__).with_name("ops.md").read_text()
    return template.format(
        torch=torch.__version__,
        ops=len(everything) - modules,
        modules=modules,
        settings=settings,
        tolerance=TOLERANCE,
        summary=summary(verdicts),
        trained_ops=listed(lambda x: x.training.status == "passed" and x.group != "module"),
        trained_modules=listed(lambda x: x.training.status == "passed" and x.group == "module"),
        without_gradient=listed(lambda x: (x.inference.status, x.training.status) == ("passed", "untested")),
        refused="\n".join(f"| {', '.join(names)} | {reason} |" for reason, names in refused.items()),
        failed=listed(lambda x: x.has_failed),
        untested=listed(lambda x: x.inference.status == "untested"),
        left_out=f"\n\nNot run for this page: {left_out}" if left_out else "",
    )
