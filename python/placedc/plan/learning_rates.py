"""A plan has a learning rate for each of the optimizer's groups. A checkpoint also has them by parameter, as it has
the moments, so that it fits a plan whose groups are in another order."""

import json
from collections.abc import Callable, Container

import numpy as np

from placedc.errors import PlanError
from placedc.plan.manifest import Manifest
from placedc.plan.signature import LEARNING_RATES


def _groups(manifest: Manifest) -> list[list[str]]:
    """For each group, the names under which its parameters' rates are saved. A plan of format 1 lists none."""
    return [[f"{key}:lr" for key in group] for group in json.loads(manifest.attachments.get(LEARNING_RATES, "[]"))]


def are_by_parameter(manifest: Manifest, saved: Container[str]) -> bool:
    """Otherwise the plan or the checkpoint has only the groups' positions."""
    names = [name for group in _groups(manifest) for name in group]
    return bool(names) and all(name in saved for name in names)


def by_parameter(manifest: Manifest, rates: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.array(rates[number]) for number, group in enumerate(_groups(manifest)) for name in group}


def by_group(manifest: Manifest, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """A group in which nothing is trained gets a rate of zero."""
    rates = []
    for group in _groups(manifest):
        found = {float(read(name)): name.removesuffix(":lr") for name in group}
        if len(found) > 1:
            each = " and ".join(f"{rate:g} for {name}" for rate, name in found.items())
            raise PlanError(
                f"the checkpoint has the learning rates {each}, which are in one group of the plan's optimizer. "
                "Group the parameters as they were when it was saved"
            )
        rates.append(next(iter(found), 0.0))
    return np.array(rates, np.float64)
