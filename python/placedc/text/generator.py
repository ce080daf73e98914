"""`pc.load_generator`, and the generator that it gives."""

import bisect
import functools
import itertools
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Self

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError, PlacedError, PlanError
from placedc.plan.call_sizes import sizes_of_call
from placedc.plan.file import PathLike
from placedc.plan.manifest import Manifest
from placedc.runtime.load import load
from placedc.runtime.runner import Runner
from placedc.text.description import Description
from placedc.text.sampling import GREEDY, Sampling, require_count

Prompt = str | Sequence[Any] | np.ndarray  # the sequence holds messages or tokens


def load_generator(plan: Plan | PathLike, **options: Any) -> "Generator":
    """Loads a plan from `pc.compile_generator`. The options are those of `pc.load`."""
    runner = load(plan, **options)
    try:
        return Generator(runner)
    except BaseException:
        runner.close()
        raise


def _longest_chunk(manifest: Manifest, most: int) -> tuple[int, str]:
    """The most tokens up to these that an entry takes, and its name. An older plan's entries each take one number."""
    for count, entry in itertools.product(range(most, 0, -1), manifest.entries):
        inputs = [tensor for role, tensor in entry.arguments if role == "input"]
        with suppress(InputError):
            sizes_of_call(entry, inputs, [(1, count) if tensor.shape else () for tensor in inputs])
            return count, entry.name
    raise PlanError("the plan has no entry for a single token: compile it again")


class Generator:
    """Continues prompts. The cache keeps the latest text, and a prompt that starts as it does is not computed again.

    A prompt is text, a list of chat messages such as {"role": "user", "content": "Hello"}, or a list of tokens.
    """

    def __init__(self, runner: Runner) -> None:
        description = Description.of(runner.manifest)
        try:
            from placedc.text.tokenizer import Tokenizer
        except ImportError as error:
            raise PlacedError(f"generating text needs the extra placedc[hf]: {error}") from None
        self.tokenizer, self.cache_length = Tokenizer(description), description.cache_length
        self._runner, self._stop_tokens = runner, frozenset(description.stop_tokens)
        self._entries, self._longest = runner.entries, max(description.entries)
        self._chunk_of = functools.cache(functools.partial(_longest_chunk, runner.manifest))
        self._switches = description.length_switches
        self._cached: list[int] = []
        self._latest: list[int] | None = None  # a text that starts with `_cached`. Texts only ever grow.
        self._switches_passed = 0  # by the text that `_cached` was computed for
        self._is_blank = True  # the cache holds only zeros
        self._lock = threading.Lock()

    def generate(self, prompt: Prompt, max_tokens: int | None = None, sampling: Sampling = GREEDY) -> str:
        """The whole continuation."""
        return "".join(self.stream(prompt, max_tokens, sampling))

    def stream(self, prompt: Prompt, max_tokens: int | None = None, sampling: Sampling = GREEDY) -> Iterator[str]:
        """The continuation, in pieces as they are made."""
        tokens = self.encode(prompt)
        return self.tokenizer.stream(self.tokens(tokens, max_tokens, sampling), before=tokens)

    def tokens(
        self, prompt: Prompt, max_tokens: int | None = None, sampling: Sampling = GREEDY, stop: bool = True
    ) -> Iterator[int]:
        """The next tokens, until there are `max_tokens`, the cache is full, or with `stop` the model ends its text."""
        require_count("max_tokens", max_tokens, least=0)
        if not isinstance(sampling, Sampling):
            raise InputError(f"`sampling` must be a pc.Sampling, not {sampling!r}")
        text = self.encode(prompt)
        room = self.cache_length + 1 - len(text)  # the last token is never fed back
        count = room if max_tokens is None else min(room, max_tokens)
        return self._continue(text, count, sampling, self._stop_tokens if stop else frozenset())

    def logits(self, prompt: Prompt) -> np.ndarray:
        """The logits of the token that follows the prompt."""
        return self._logits(self.encode(prompt))

    def encode(self, prompt: Prompt) -> list[int]:
        """The prompt's tokens. Raises InputError if there are none, or more than the cache holds."""
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if isinstance(items, str):
            tokens = self.tokenizer.encode(items)
        elif isinstance(items, Sequence) and all(isinstance(x, Integral) and abs(int(x)) < 2**63 for x in items):
            tokens = list(map(int, items))
        elif isinstance(items, Sequence) and all(map(self.tokenizer.is_message, items)):
            tokens = self.tokenizer.encode_chat(items)
        else:
            raise InputError('a prompt is text, a list of tokens, or a list of messages with a "role" and a "content"')
        if not tokens:
            raise InputError("the prompt is empty: the model needs at least one token to continue from")
        if len(tokens) > self.cache_length:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, and the plan's cache holds {self.cache_length}: "
                "shorten it, or compile with a larger cache length"
            )
        return tokens

    def forget(self) -> None:
        """The next prompt is computed from its start."""
        with self._lock:
            self._cached = []

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._runner.__exit__(kind, error, traceback)

    def _continue(self, text: list[int], count: int, sampling: Sampling, stops: frozenset[int]) -> Iterator[int]:
        # Under MPI, every process must draw the same tokens.
        seed = self._runner.agreed(secrets.randbits(63)) if sampling.seed is None else sampling.seed
        random = np.random.default_rng(seed)
        for _ in range(count):
            text.append(sampling.pick(self._logits(text), random))
            if text[-1] in stops:
                return
            yield text[-1]

    def _logits(self, text: list[int]) -> np.ndarray:
        with self._lock:
            was_blank, logits = self._is_blank, self._fill_cache(text)
            # A mask does not stop a NaN or an infinity that an earlier text left in the cache, since 0 x NaN is NaN.
            # One that gets through ends up in the logits, so only then is the cache wiped.
            if not was_blank and np.isnan(logits.max()):
                self._cached = []
                self._runner.reset_state()
                logits = self._fill_cache(text)
            return logits

    def _fill_cache(self, text: list[int]) -> np.ndarray:
        self._is_blank = False
        if (passed := bisect.bisect_left(self._switches, len(text))) != self._switches_passed:
            self._cached, self._switches_passed = [], passed
        length = [np.array(len(text), np.int64)] if self._switches else []
        del self._cached[self._known(text) :]
        self._latest = text
        while (start := len(self._cached)) < len(text):
            count, entry = self._chunk_of(min(len(text) - start, self._longest))
            tokens = text[start : start + count]
            logits = self._entries[entry](np.array([tokens], np.int64), np.array(start, np.int64), *length)
            self._cached += tokens
        return logits

    def _known(self, text: list[int]) -> int:
        """How many tokens need not be fed again. The last always is, for its logits."""
        most = min(len(self._cached), len(text) - 1)
        if text is self._latest or self._cached[:most] == text[:most]:
            return most
        return next(position for position in range(most) if self._cached[position] != text[position])
