"""The IR that docs/walkthrough.md shows: one small model after each phase."""

import re

import torch
from mlir import ir

from placedc.driver.arguments import pass_options
from placedc.driver.examples import entry_examples
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context
from placedc.passes.phases import PHASES


def with_current_ir(page: str) -> str:
    """The page's own Python defines the model. Each block of IR follows a comment that names its phase."""
    names = {}
    exec(re.search(r"```python\n(.*?)\nplan = ", page, re.DOTALL)[1], names)
    texts = _after_each_phase(names["model"], names["x"], names["sbp"], microbatches=1)
    texts["pipeline"] = _after_each_phase(names["model"], names["x"], names["sbp"], microbatches=2)["pipeline"]
    return re.sub(
        r"(<!-- after (\w+) -->\n```mlir\n).*?```", lambda x: f"{x[1]}{texts[x[2]]}```", page, flags=re.DOTALL
    )


def _after_each_phase(
    model: torch.nn.Module, x: torch.Tensor, sbp: dict[str, str], microbatches: int
) -> dict[str, str]:
    options, texts = pass_options("cpu:0,1", "x86-64-v3", None, microbatches, None, None), {}
    with new_context(), ir.Location.unknown():
        module = import_model(model, entry_examples((x,), None, None), sbp).module
        for phase in PHASES:
            for step in phase.steps:
                step(module, options)
            texts[phase.name] = str(module)
    return texts
