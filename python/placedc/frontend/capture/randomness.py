"""The random generators that a model can reach. A plan follows only torch's default one, with a stream of its own."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from placedc.errors import CompileError
from placedc.frontend.capture.recorder import Recorder, untraced
from placedc.frontend.frames import is_users

DRAW_WITH_TORCH = (
    "A plan would repeat one draw for ever. Use torch.rand and the like, or pass the value in as a tensor."
)


class GeneratorModel:
    """Takes the place of torch's default generator. Going back to a saved state repeats the draws since then."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_reseeded = False
        self._recorder, self._real, self._thread = recorder, torch.default_generator, threading.get_ident()
        self._saved: dict[int, tuple[torch.Tensor, int]] = {}

    def __getattr__(self, name: str) -> Any:
        is_modelled = threading.get_ident() == self._thread and name in ("get_state", "set_state", "manual_seed")
        return getattr(self, f"_{name}") if is_modelled else getattr(self._real, name)

    def _get_state(self) -> torch.Tensor:
        with untraced():
            state = self._real.get_state()
        self._saved[id(state)] = state, self._recorder.draws
        return state

    def _set_state(self, state: torch.Tensor) -> None:
        if id(state) in self._saved:
            self._recorder.draws = self._saved[id(state)][1]
        else:
            self.is_reseeded = True

    def _manual_seed(self, seed: int) -> torch.Generator:
        self.is_reseeded = True
        return self._real


def refused_draws(recorder: Recorder) -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """A module, a name and a replacement for each function that uses a global generator or makes an unseeded one."""

    def refusing(module: Any, name: str, is_refused: Callable[..., bool]) -> tuple[object, str, Callable[..., Any]]:
        original = getattr(module, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            # The caller is behind this frame and the one that tells threads apart.
            if is_users(inspect.stack(0)[2].filename) and is_refused(*args, **kwargs):
                recorder.failures.append(
                    CompileError(f"forward draws from `{module.__name__}.{name}`. {DRAW_WITH_TORCH}")
                )
                raise recorder.failures[-1]
            return original(*args, **kwargs)

        return module, name, draw

    for module in (random, np.random):
        for name in module.__all__:
            is_global = isinstance(
                getattr(getattr(module, name), "__self__", None), random.Random | np.random.RandomState
            )
            if is_global and "state" not in name:
                yield refusing(module, name, lambda *args, **kwargs: True)
    yield refusing(np.random, "default_rng", lambda seed=None: seed is None)
