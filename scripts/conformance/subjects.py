"""The ops and modules that PyTorch tests itself on (OpInfo and ModuleInfo), and its samples of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db

from conformance.samples import Sample

# OpInfo seeds the generator around each random op, and placedc refuses a forward that does that.
common_methods_invocations.wrapper_set_seed = lambda op, /, *args, **kwargs: op(*args, **kwargs)


def _spaced(items: Sequence[Any], count: int) -> list[Any]:
    """The last item, and others evenly spaced before it: the first samples are often a single element."""
    return [items[i] for i in sorted({len(items) - 1 - len(items) * i // count for i in range(count)}) if items]


@dataclass(frozen=True)
class Op:
    info: Any

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.info.name, self.info.variant_test_name]))

    def samples(self, count: int, dtype: torch.dtype, training: bool) -> Iterator[Sample]:
        torch.manual_seed(0)
        for given in _spaced(list(self.info.sample_inputs("cpu", dtype)), count):
            yield Sample.of(self.info.op, given.input, *given.args, **given.kwargs)


@dataclass(frozen=True)
class Module:
    info: Any

    @property
    def name(self) -> str:
        return self.info.name

    def samples(self, count: int, dtype: torch.dtype, training: bool) -> Iterator[Sample]:
        torch.manual_seed(0)
        inputs = self.info.module_inputs_func(self.info, "cpu", dtype, requires_grad=False, training=training)
        for given in _spaced([each for each in inputs if each.forward_input is not None], count):
            module = self.info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
            call = given.forward_input
            module.to(dtype).train(training)
            if self.info.is_lazy:
                module(*call.args, **call.kwargs)
            yield Sample.of(module, *call.args, **call.kwargs)


Subject = Op | Module


def subjects(globs: Sequence[str], dtype_name: str) -> list[Subject]:
    """Those that match a glob, and that PyTorch runs on a CPU in this dtype."""
    dtype = getattr(torch, dtype_name)
    ops = [Op(info) for info in common_methods_invocations.op_db if info.supports_dtype(dtype, "cpu")]
    modules = [Module(info) for info in module_db if dtype in info.supported_dtypes("cpu")]
    found = [x for x in (*ops, *modules) if any(fnmatchcase(x.name, glob) for glob in globs)]
    return sorted(found, key=lambda subject: subject.name)
