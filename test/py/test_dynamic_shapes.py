"""`dynamic_shapes`: its forms, what becomes of guards, exported programs, and sizes that come from data."""

import contextlib
import json
import logging
import math
import re

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional

import placedc as pc
from compare import Function, assert_matches
from placedc.cli.main import main
from placedc.frontend.interpreted import Interpreted
from varying_sizes import check_calls

ROWS, COLUMNS = Dim("rows", max=12), Dim("columns", max=12)


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def agrees(function, calls, spec=({0: ROWS, 1: COLUMNS},)):
    run = Interpreted(Function(function), calls[0], None, spec)
    for inputs in calls:
        assert_matches(run(*inputs), function(*inputs))
    return run


def test_ops_at_one_at_the_bound_and_between():
    def function(x):
        (rows, columns), image = x.shape, x[None, None]
        written = x.clone()
        written[1:, ::2] += 1
        return (
            x.mean(0) * rows / columns**0.5,
            x.var(correction=0),
            x[: min(rows, 4)],
            x[:, :3] + x[:, -3:].flip(1),
            torch.cat([x.T.reshape(-1), torch.arange(rows) % columns]),
            written,
            functional.adaptive_avg_pool2d(image, (3, 1)),
            functional.max_pool2d(image, 3, 2, 1),
            functional.interpolate(image, scale_factor=1.5, mode="bilinear", align_corners=True),
            functional.interpolate(image, (5, 2 * columns)),
            functional.conv_transpose2d(image, torch.arange(9.0).view(1, 1, 3, 3), stride=2, padding=1),
        )

    agrees(function, matrices((1, 1), (12, 12), (7, 1), (1, 5), (3, 11)))


def test_functions_of_a_size():
    def function(x):
        rows, columns = x.shape
        torch._assert(x.ndim == 2, f"{rows} rows of " + str(columns))
        return (
            x / math.sqrt(rows) + round(columns / 2),
            x * torch.tensor(rows).log() / math.prod(x.shape),
            torch.linspace(-1, 2, steps=columns),
            functional.one_hot(x.argmax(1), columns),
        )

    agrees(function, matrices((4, 6), (1, 1), (12, 5), (2, 3)))


def test_a_language_model_takes_one_text_of_one_token():
    config = transformers.LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    model, calls = transformers.LlamaModel(config).eval(), [torch.randint(9, x) for x in ((2, 5), (1, 1), (3, 12))]
    run = Interpreted(model, (calls[0],), None, {"input_ids": (ROWS, COLUMNS)})
    for tokens in calls:
        assert_matches(run(tokens), model(tokens))


class Nested(nn.Module):
    def forward(self, pair, scale=None, **others):
        return pair[0][1:] * pair[1]["half"].repeat(2) * others["same"].sum()


@pytest.mark.parametrize("by_name", [True, False])
def test_derived_sizes_in_nested_arguments(by_name):
    def call(n):
        return ([torch.randn(2 * n + 1), {"half": torch.randn(n)}],), {"same": torch.randn(n)}

    spec = {"pair": [{0: 2 * ROWS + 1}, {"half": [ROWS]}], "same": {-1: ROWS}}
    run = Interpreted(Nested(), *call(3), spec if by_name else tuple(spec.values()))
    for args, kwargs in map(call, (1, 12)):
        assert_matches(run(*args, **kwargs), Nested()(*args, **kwargs))
    with pytest.raises(pc.InputError, match="rows from 1 to 12"):
        run(*call(13)[0], **call(13)[1])


def test_automatic_sizes_are_tied_or_fixed_as_the_model_needs():
    spec = ({0: Dim.DYNAMIC(max=9), 1: Dim.AUTO}, {0: Dim.AUTO})
    calls = [(torch.randn(n, 4), torch.randn(n)) for n in (4, 1, 9)]
    agrees(lambda x, y: x @ torch.ones(4) + y, calls, spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (({0: Dim("n")},), "dimension 0 of `inputs_0` varies and has no upper bound"),
        (({0: Dim.AUTO},), "no upper bound"),
        (({0: Dim("n", max=3)},), "is 4 in the example.*n from 1 to 3"),
        (({0: ROWS, 1: ROWS},), "makes rows 6 in the example, and an earlier one makes it 4"),
        (({0: 3 * ROWS},), r"is 4, which is not 3 \* rows"),
        (({2: ROWS},), "has 2 dimensions"),
        ({"x": {0: ROWS}}, "names 'x', and the example's arguments are inputs"),
        ((None, None), "has 2 items"),
    ],
)
def test_a_bad_request_is_refused(spec, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(Function(torch.neg), (torch.ones(4, 6),), dynamic_shapes=spec)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x),
        lambda x: x.view(24),
        lambda x: x + {"7": 1}.get(str(x.shape[0]), 0),
        lambda x: x * (f"{x.shape[0]}" != "7"),
        lambda x: x + {"len7": 1}.get(f"len{x.shape[0]}", 0),
        lambda x: x * ("7" in str(x.shape)),
        lambda x: x * len(json.dumps(x.shape, default=repr)),
        lambda x: x * f"{x.shape[0] / 2}".endswith(".5"),
        lambda x: x * int(math.sqrt(x.shape[0])),
        lambda x: x * 2 if 3 < x.shape[0] < 5 else x,
    ],
)
def test_the_line_that_fixes_a_size_is_named(function):
    with pytest.raises(pc.CompileError, match=rf"py:{function.__code__.co_firstlineno}: .*rows varies.*fixes it to 4"):
        pc.compile(Function(function), (torch.ones(4, 6),), dynamic_shapes=({0: ROWS},))


def test_text_in_a_message_leaves_a_size_free():
    def forward(x):
        print(f"rows: {x.shape[0]}", x.shape)
        logging.getLogger("model").warning("%s", x.shape)
        torch._check(x.shape[1] == 6, lambda: f"{x.shape}")
        torch._assert(x.shape[1] == 6, f"{x.shape}")
        with contextlib.suppress(ValueError):
            raise ValueError(f"{x.shape}")
        return x * 2

    with pc.load(pc.compile(Function(forward), (torch.ones(4, 6),), dynamic_shapes=({0: ROWS},))) as run:
        torch.testing.assert_close(run(torch.ones(7, 6)), torch.full((7, 6), 2.0))


def test_a_size_from_data_is_not_mistaken_for_its_name():
    with pytest.raises(pc.CompileError, match="depends on the data"):
        pc.compile(Function(lambda x: x * (f"n{x[x > 0].shape[0]}" == "n3")), (torch.ones(3),))


@pytest.mark.parametrize(
    ("function", "taken", "refused"),
    [
        (lambda x: x * 2 if x.shape[0] > 1 else x, (2, 1), (1, 6)),
        (lambda x: x.sum(1, keepdim=True).squeeze(), (2, 1), (1, 6)),
        (lambda x: x.tensor_split(3), (7, 1), (5, 6)),
        (lambda x: torch.cross(x[:, :3], x[:, 3:6]), (2, 6), (3, 6)),
        (lambda x: x[:, 2], (1, 3), (4, 2)),
        (lambda x: ((y := x * 2).T.contiguous().add_(1), y), (2, 2), (4, 1)),
        (lambda x: ((y := x * 2).T.reshape(-1), y[0].zero_()), (2, 2), (1, 6)),
        (lambda x: ((y := x * 2)[:, :3].flatten()[1:].add_(1), y + 1), (2, 4), (4, 3)),
        (lambda x: x.view(-1, x.shape[1] // 3, 3).sum(2), (1, 12), (4, 7)),
        (lambda x: x * 2 if x.shape[0] < x.shape[1] else x, (11, 12), (6, 6)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the plan takes", "ignore:.*torch.cross without")
def test_a_call_that_breaks_a_guard_is_refused(function, taken, refused):
    run = agrees(function, matrices((4, 6), taken))
    with pytest.raises(pc.InputError):
        run(torch.ones(refused))


def test_a_write_to_a_copy_matters_only_if_its_source_is_seen_again():
    agrees(lambda x: (x * 2).T.contiguous().add_(1).T.reshape(-1).relu_(), matrices((4, 6), (1, 6), (4, 1)))
    with pytest.warns(UserWarning, match=r"test_dynamic_shapes.py:\d+: .*takes rows from 2 to 12"):
        Interpreted(Function(lambda x: x.T.contiguous().add_(1)), (torch.ones(4, 6),), None, ({0: ROWS},))


def test_a_change_of_memory_format_may_alias_too():
    model = Function(lambda x: x.to(memory_format=torch.channels_last).add_(1))
    with pytest.warns(UserWarning, match="takes rows from 2 to 12"):
        Interpreted(model, (torch.ones(2, 4, 3, 3),), None, ({1: ROWS},))


def test_a_branch_on_a_size_of_one_is_reported():
    model = Function(lambda x: x * 2 if x.shape[0] > 1 else x)
    with pytest.warns(UserWarning, match=r"test_dynamic_shapes.py:\d+: .*takes rows from 2 to 12"):
        Interpreted(model, (torch.ones(3),), None, ({0: ROWS},))
    with pytest.raises(pc.CompileError, match="one path when rows is 1"):
        Interpreted(model, (torch.ones(1),), None, ({0: ROWS},))


def test_a_size_that_is_kept_for_later_calls_is_refused():
    class First(nn.Module):
        first = None

        def forward(self, x):
            self.first = self.first or x.shape
            return x * self.first[0]

    with pytest.raises(pc.CompileError, match="forward changes `first"):
        Interpreted(First(), (torch.ones(3),), None, ({0: ROWS},))


def test_an_empty_selection_has_a_nan_median_and_no_maximum():
    calls = [(torch.tensor([1.0, -2, 3]),), (-torch.ones(3),)]
    agrees(lambda x: (x[x > 0].median(), x[x > 0].mean(), x[x > 0].sum()), calls, None)
    with pytest.raises(pc.InputError):
        agrees(lambda x: x[x > 0].max(), calls[:1], None)(*calls[1])


def test_a_saved_program_keeps_its_sizes(tmp_path, capsys):
    model, source, target = nn.Softmax(1), str(tmp_path / "a.pt2"), str(tmp_path / "a.plan")
    program = torch.export.export(model, (torch.ones(4, 6),), dynamic_shapes=({0: ROWS, 1: Dim("free")},))
    torch.export.save(program, source)
    with pytest.raises(pc.InputError, match="input_0 from 1 to 12 and input_1 from 1 to 6"):
        Interpreted(source)(torch.ones(4, 7))
    assert main(["compile", source, "-o", target, "--max", "free=9"]) == 1
    assert "sizes that vary are input_0, input_1" in capsys.readouterr().err
    assert main(["compile", source, "-o", target, "--max", "input_1=9"]) == 0
    with pc.load(target) as run:
        for (x,) in matrices((12, 9), (1, 1)):
            assert_matches(run(x), model(x))
    for command, printed in [
        (["explain", target], "float32[3, input_1]"),
        (["bench", target, "--seconds", "0.01"], "main with input_0=3, input_1=9"),
        (["verify", source, target], "output: ok"),
    ]:
        assert main([*command, "--size", "input_0=3"]) == 0
        assert printed in capsys.readouterr().out
        assert main([*command, "--size", "input_0=13"]) == 1
        assert "from 1 to 12" in capsys.readouterr().err


def selections(x):
    count = (x[0] > 0).sum().item()
    written = x.clone()
    written[x > 0] = x[x > 0] * 2
    return (
        x.nonzero(),
        x[x[:, 0] > 0].sum(0),
        x.masked_select(x[0] < 0),
        x.unique(return_inverse=True, return_counts=True),
        x.unique(dim=-2),
        x.flatten().unique_consecutive(return_counts=True),
        x[:, :count] * count,
        x[:, -count:],
        written,
    )


def test_sizes_from_data():
    calls = [(torch.randint(-1, 2, shape).float(),) for shape in ((5, 3), (12, 3), (1, 3))]
    agrees(selections, [*calls, (torch.zeros(2, 3),), (torch.ones(12, 3),)], ({0: ROWS},))


def test_a_plan_returns_and_checks_sizes_from_data():
    def function(x):
        count = x[0].long().item()
        torch._check(count >= 0)
        torch._check(count <= 5)
        return x[x > 1] * 2, torch.arange(count)

    calls = [(torch.tensor(x),) for x in ([2.0, 0, 3], [0.0], [5.0] * 12)]
    with pc.load(check_calls(Function(function), calls, ({0: ROWS},))) as run:
        for bad in (-1.0, 1e6):
            with pytest.raises(pc.InputError, match=r"test_dynamic_shapes\.py"):
                run(torch.tensor([bad]))


@pytest.mark.parametrize(
    ("function", "claim"),
    [(lambda x: x.nonzero().squeeze(), "n != 1"), (lambda x: x[x > 0][:3] + torch.ones(3), "min(3, n) == 3")],
)
def test_what_tracing_assumed_of_the_data_is_stated(function, claim):
    run = Interpreted(Function(function), (torch.ones(4),), None, None)
    with pytest.raises(pc.InputError, match=re.escape(f"needs {claim}, where n is a count")):
        run(torch.eye(4)[0])


def test_training_on_a_short_last_batch():
    class Model(nn.Sequential):
        def forward(self, x, labels):
            return functional.cross_entropy(super().forward(x[labels > 0]).mean(2), labels[labels > 0])

    model = Model(nn.Conv1d(2, 3, 3, stride=2, padding=1))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    batches = [(torch.randn(n, 2, length), (torch.arange(n) + 1) % 3) for n, length in ((4, 6), (12, 12), (1, 1))]
    spec = {"x": {0: ROWS, 2: COLUMNS}, "labels": {0: ROWS}}
    with pc.load(pc.compile_training(model, batches[0], optimizer=optimizer, dynamic_shapes=spec)) as run:
        for batch in batches:
            optimizer.zero_grad()
            (loss := model(*batch)).backward()
            optimizer.step()
            assert_matches(run(*batch), loss.detach())
        assert_matches([run.state_dict()[name] for name in model.state_dict()], list(model.state_dict().values()))
