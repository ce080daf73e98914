"""What importing makes of a model's inputs, outputs, weights, state and annotations, and what it refuses."""

import copy
import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from torch import nn

from placedc.errors import CompileError, InputError
from placedc.frontend.annotations import local_map, to_global
from placedc.frontend.importer import import_model
from placedc.frontend.interpreted import Interpreted
from placedc.ir import source
from placedc.ir.dialect import new_context, placed
from placedc.ir.functions import argument_ports, body_ops, functions, result_ports
from placedc.ir.types import sbp_from
from placedc.layout import split
from placedc.plan.signature import RANDOM_STATE, Signature
from test_frontend_ops import Function, agrees, randn


def import_entries(model, sbp=None, **entries):
    with new_context():
        return import_model(model, {name: (args, {}) for name, args in entries.items()}, sbp or {})


def ports(function):
    return tuple([f"{port.role} {port.name}" for port in of(function)] for of in (argument_ports, result_ports))


def ops(imported, kind):
    return [op for op in body_ops(functions(imported.module)[0]) if isinstance(op, kind)]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(1, 1, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.full([4], 2.0), persistent=False)

    def forward(self, x):
        return self.second(self.first(x)) * self.scale


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(2, 2))

    def forward(self, x):
        if len(x) == 2:
            self.counts += 1
            self.counts.view(-1)[0].add_(10)
        return x + self.counts.sum() if len(x) < 4 else x


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor | None = None


torch.export.register_dataclass(Pair, serialized_type_name="test_frontend.Pair")


class Nested(nn.Module):
    def forward(self, batch, xs, extra=None, scale=1.0, *, flag=True):
        return batch["ids"] * scale, {"a": xs[0] + xs[1], "n": 3, "none": None}, [Pair(xs[1])]


def nested_call():
    return ({"ids": randn(2)}, [randn(3), randn(1)]), {"scale": 2.0, "flag": True}


def test_nested_inputs_and_outputs():
    args, kwargs = nested_call()
    run = Interpreted(Nested(), args, kwargs)
    assert ports(run.function) == (
        ["input batch.ids", "input xs.0", "input xs.1"],
        ["output 0", "output 1.a", "output 2.0.first"],
    )
    scaled, record, [pair] = Nested()(*args, **kwargs)
    expected = (scaled, record, [vars(pair)])
    torch.testing.assert_close(run(*args, **kwargs), expected)
    torch.testing.assert_close(run(*args, None, 2.0), expected)
    torch.testing.assert_close(run(xs=args[1], scale=2.0, batch=args[0]), expected)


def test_a_signature_survives_json_and_rejects_other_calls():
    original = Interpreted(Nested(), *nested_call()).imported.signatures["main"]
    signature = Signature.from_json(json.loads(json.dumps(original.to_json())))
    assert signature == original
    args, kwargs = signature.nest("abc")
    assert (args, kwargs) == (({"ids": "a"}, ["b", "c"]), {"scale": 2.0, "flag": True})
    assert signature.flatten(args, kwargs) == ["a", "b", "c"]
    for bad_args, bad_kwargs, message in [
        (args[:1], kwargs, "`xs` is missing"),
        (args, {}, "`scale` is missing"),
        (args, {"scale": 3.0}, "constant 2.0, and cannot be 3.0"),
        (args, {"scale": np.ones(2)}, "constant 2.0"),
        (args, {**kwargs, "flag": 1}, "constant True"),
        (args, {**kwargs, "extra": "d"}, "unexpected argument `extra`"),
        (args, {**kwargs, "xs": args[1]}, "given twice"),
        ((*args, None, 2.0, True), {}, "too many"),
        (({"id": "a"}, args[1]), kwargs, r"keys \['ids'\]"),
        ((args[0], ["b"]), kwargs, "list of 2 items"),
    ]:
        with pytest.raises(InputError, match=message):
            signature.flatten(bad_args, bad_kwargs)


def test_one_example_given_twice_is_two_inputs():
    x = randn(3, 2).t()
    run = Interpreted(Function(torch.sub), (x, x))
    torch.testing.assert_close(run(x, 3 * x), -2 * x)


def test_examples_may_be_arrays():
    run = Interpreted(Function(torch.neg), (np.ones((2, 3), ">f4")[::-1],))
    torch.testing.assert_close(run(torch.ones(2, 3)), -torch.ones(2, 3))


def test_weights_have_one_key_and_all_their_names():
    imported = agrees(Tied(), randn(2, 4)).imported
    assert {key: weight.names for key, weight in imported.weights.items()} == {
        "first.weight": ("first.weight", "second.weight"),
        "first.bias": ("first.bias",),
        "second.bias": ("second.bias",),
        "unused.weight": ("unused.weight",),
        "scale": (),
    }
    assert len(ops(imported, placed.ParameterOp)) == 4


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = Tied()
    weights = import_entries(model, main=(randn(2, 4),)).weights
    assert len(weights) == 5 and all(weight.value is None for weight in weights.values())


def test_captured_tensors_of_different_entries_stay_apart():
    outside = torch.arange(3.0)
    agrees(lambda: outside * torch.tensor([1, 2, 3], dtype=torch.int32).float())
    model = Function(lambda x: x + torch.tensor([float(len(x))]))
    weights = import_entries(model, two=(randn(2),), three=(randn(3),)).weights
    assert sorted(weight.value.item() for weight in weights.values()) == [2, 3]


def test_state_advances_and_the_model_is_left_alone():
    model = Counter()
    Interpreted(model, (randn(2),))
    assert not model.counts.any()
    agrees(model, randn(2), calls=3)


def test_state_is_an_argument_of_every_entry_that_uses_it():
    imported = import_entries(Counter(), writes=(randn(2),), reads=(randn(3),), ignores=(randn(4),))
    assert [ports(function) for function in functions(imported.module)] == [
        (["input x", "state counts"], ["output output", "state counts"]),
        (["input x", "state counts"], ["output output"]),
        (["input x"], ["output output"]),
    ]


def test_a_write_shows_through_every_name_of_a_tied_buffer():
    model = nn.Sequential(Counter(), Counter())
    model[1].counts = model[0].counts
    agrees(model, randn(2), calls=2)


def test_a_write_to_overlapping_buffers_is_refused():
    model = Counter()
    model.register_buffer("row", model.counts[0])
    with pytest.raises(CompileError, match="`counts`, which shares memory with `row`"):
        Interpreted(model, (randn(2),))


def test_a_mutated_parameter_is_state():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return x * self.weight.mul_(0.5)

    agrees(Decaying(), randn(2), calls=3)


def test_mutated_inputs_and_random_state_are_ports():
    x = torch.zeros(3)
    run = Interpreted(Function(lambda x: x.add_(torch.rand(3)) * 2), (x,))
    state = f"state {RANDOM_STATE}"
    assert ports(run.function) == (["input inputs_0", state], ["output output", "input inputs_0", state])
    assert not x.any()


def test_ops_know_their_module_and_line():
    imported = import_entries(Tied(), main=(randn(2, 4),))
    first, _ = ops(imported, placed.MatmulOp)
    assert source.module_of(first.location) == "first"
    assert "self.second(self.first(x))" in source.describe(first.location, "")


# ---- Exported programs


@pytest.mark.parametrize("prepare", [lambda program: program, lambda program: program.run_decompositions()])
def test_a_saved_program_keeps_ties_and_state(tmp_path, prepare):
    model, x = nn.Sequential(Tied(), Counter()), randn(2, 4)
    torch.export.save(prepare(torch.export.export(model, (x,))), tmp_path / "model.pt2")
    for run in (Interpreted(tmp_path / "model.pt2"), Interpreted(str(tmp_path / "model.pt2"), (x,))):
        eager = copy.deepcopy(model)
        for _ in range(2):
            torch.testing.assert_close(run(x), eager(x))
        assert run.imported.weights["0.first.weight"].names == ("0.first.weight", "0.second.weight")
        assert {name for weight in run.imported.weights.values() for name in weight.names} == set(model.state_dict())


def test_dynamic_dimensions_are_specialised():
    model = Tied()
    program = torch.export.export(model, (randn(2, 4),), dynamic_shapes=[{0: torch.export.Dim("rows", max=8)}])
    torch.testing.assert_close(Interpreted(program)(randn(2, 4)), model(randn(2, 4)))
    run = Interpreted(program, (randn(5, 4),))
    torch.testing.assert_close(run(x=randn(5, 4)), model(randn(5, 4)))
    first, _ = ops(run.imported, placed.MatmulOp)
    assert source.module_of(first.location) == "first" and "test_frontend.py" in source.source_of(first.location)
    for bad in (randn(9, 4), randn(2, 3)):
        with pytest.raises(CompileError):
            Interpreted(program, (bad,))


def test_a_program_takes_examples_by_position_or_by_name():
    (batch, xs), kwargs = nested_call()
    program = torch.export.export(Nested(), (batch,), {"xs": xs, **kwargs})
    for run in (Interpreted(program, (batch, xs)), Interpreted(program, (), {"xs": xs, "batch": batch})):
        torch.testing.assert_close(run(batch, xs)[0], batch["ids"] * 2)
    with pytest.raises(CompileError, match="`xs` is missing"):
        Interpreted(program, (batch,))


def test_what_is_not_a_model_is_refused(tmp_path):
    (tmp_path / "text.pt2").write_text("hello")
    torch.save({}, tmp_path / "weights.pt2")
    for name in ("missing.pt2", "text.pt2", "weights.pt2"):
        with pytest.raises(CompileError, match=f"cannot load .*{name}"):
            Interpreted(tmp_path / name)
    with pytest.raises(CompileError, match="not a function"):
        Interpreted(lambda x: x)


# ---- Globs


def test_globs_reach_inputs_and_any_name_of_a_tied_weight():
    imported = import_entries(Tied(), {"x": "S0", "second.w*": "S(-1)"}, main=(randn(2, 4),))
    assert argument_ports(functions(imported.module)[0])[0].sbp == (split(0),)
    asked = {op.key.value: sbp_from(op.sbp) for op in ops(imported, placed.ParameterOp) if op.sbp is not None}
    assert asked == {"first.weight": (split(1),)}


@pytest.mark.parametrize(
    ("sbp", "message"),
    [
        ({"frist.weight": "B"}, "'frist.weight' matches no.*closest names are first.weight"),
        ({"*.bias": "S0", "first.b*": "B"}, r"disagree on `first.bias`: '\*.bias' says S\(0\) and 'first.b\*' says B"),
        ({"first.weight": "S0", "second.weight": "S1"}, "`first.weight` and `second.weight`, which are tied"),
        ({"first.*": "S1"}, r"'first.\*' does not fit `first.bias`.*out of range"),
        ({"x": "S2"}, "'x' does not fit `x`"),
    ],
)
def test_bad_globs(sbp, message):
    with pytest.raises(CompileError, match=message):
        import_entries(Tied(), sbp, main=(randn(2, 4),))


# ---- Annotations


def row_sums(x):
    return local_map(lambda shard: shard.square().sum(0), "cpu:0,1,2", "S(0)", "P")(x)


def two_results(x):
    mapped = local_map(lambda a, b, n: (a * b * n, b + 1), "cpu:0,1/2,3", ["S0,S0", "B,B", None], ["S0,S0", "B,B"])
    product, row = mapped(x, x[0], 2)
    return product + row


@pytest.mark.parametrize(
    ("annotated", "plain"),
    [
        (lambda x: to_global(to_global(x, "cpu:0,1", split(-1)).sin(), sbp="B"), torch.sin),
        (row_sums, lambda x: x.square().sum(0)),
        (two_results, lambda x: x * x[0] * 2 + x[0] + 1),
        (local_map(lambda x: x.amax(1), "cpu:1,0", "S1", "P(max)"), lambda x: x.amax(1)),
        (local_map(lambda x: x * 2, "cpu:0,1,2,3", "S1", "S1"), lambda x: x * 2),
        (local_map(lambda x: x.sum() * 2, "cpu:0,1", "P", "P"), lambda x: x.sum() * 2),
    ],
)
def test_annotations_change_no_value_or_gradient(annotated, plain, tmp_path):
    x = randn(7, 3).requires_grad_()
    torch.testing.assert_close(annotated(x), plain(x))
    torch.testing.assert_close(*(torch.autograd.grad(fn(x).sin().sum(), x) for fn in (annotated, plain)))
    torch.export.save(torch.export.export(Function(annotated), (x,)), tmp_path / "model.pt2")
    run = Interpreted(tmp_path / "model.pt2")
    torch.testing.assert_close(run(x), plain(x))
    assert ops(run.imported, placed.ToGlobalOp | placed.FromLocalOp)


def test_local_map_sees_each_ranks_shard():
    run = agrees(local_map(lambda x: x.sum(0, keepdim=True), "cpu:0,1,2", "S0", "S0"), torch.arange(7.0))
    assert run(torch.arange(7.0)).tolist() == [3, 7, 11]
    assert [op.rank.value for op in ops(run.imported, placed.ToLocalOp)] == [0, 1, 2]


def test_a_move_to_cuda_changes_the_device_alone():
    imported = import_entries(Function(lambda x: (x.to("cuda") + 1).cpu()), main=(randn(2),))
    assert [(op.device.value, op.placement) for op in ops(imported, placed.ToGlobalOp)] == [
        ("cuda", None),
        ("cpu", None),
    ]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: to_global(x, "cpu:0,1", "S(2)"), "out of range"),
        (lambda x: to_global(x, "cpu:0,1", "B,B"), "one SBP for each"),
        (lambda x: to_global(x, "tpu:0"), "unknown device"),
        (lambda x: local_map(torch.neg, "cpu:0,1", "S0", "B")(x), "not the shards of a tensor"),
        (lambda x: local_map(torch.add, "cpu:0,1", "S0", "S0")(x, x), "each of the 2 arguments"),
        (lambda x: x if x.sum() > 0 else -x, "depends on the data"),
        (lambda x: x @ x, "same reduction dim"),
        (lambda x: x @ x.T.double(), r"float32\[5, 2\], float64\[2, 5\].*one dtype"),
        (lambda x: x.index_put((torch.arange(2),), x), "do not broadcast"),
    ],
)
def test_errors_name_the_users_line(fn, message):
    with pytest.raises(CompileError, match=rf"test_frontend.py:{fn.__code__.co_firstlineno}: .*{message}"):
        Interpreted(Function(fn), (randn(5, 2),))


def test_one_error_lists_everything_unsupported():
    class Unsupported(nn.Module):
        def forward(self, x):
            a = torch.ones(x.long().sum().item()).sum()
            b = x.view(torch.int16)[:, :2]
            c = torch.fft.fft(x).abs()
            d = torch.linalg.inv(b + c)
            return a + d

    with pytest.raises(CompileError) as caught:
        Interpreted(Unsupported(), (randn(2, 2),))
    listed = re.findall(r"test_frontend.py:\d+: (.*)\n +(\w+) ", str(caught.value))
    for line, reason in [("a", "depends on the data"), ("b", "another size"), ("c", "complex64"), ("d", "no lowering")]:
        assert any(reason in text for text, start in listed if start == line)
