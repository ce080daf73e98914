"""Pipeline stages and microbatches give the single-device answer."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import placedc as pc
from compare import assert_matches, check


def mlp(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)))


def ranks_holding(plan, name):
    return sorted({r for s in plan.manifest.shards if s.tensor.name == name for r in s.tensor.layout.placement.ranks})


class SixOps(nn.Module):
    def forward(self, a, b, c, d):
        x = a * b
        y = x + c
        z = (y - d).tanh()
        return z * x + a, y


def in_turn(stage_at):
    numbers = itertools.count()
    return lambda node: stage_at(next(numbers))


@pytest.mark.parametrize("stage_at", [*(lambda n, cut=cut: int(n >= cut) for cut in range(7)), lambda n: n % 3])
def test_a_graph_is_cut_anywhere_or_dealt_out_in_turn(stage_at):
    inputs = [torch.randn(7, 5) for _ in range(4)]
    check(SixOps(), inputs, stages=["cpu:0", "cpu:1", "cpu:2"], stage_of=in_turn(stage_at), microbatches=3)


def test_stages_differ_in_size_and_device_and_share_ranks(device):
    stages = [f"{device}:0,1", "cpu:2,3,4", f"{device}:1", "cpu:4,0"]
    options = {"stage_of": {str(i): i for i in range(4)}, "sbp": {"input": "S(0)", "3.0.weight": "S(1)"}}
    plan = check(mlp(6, 9, 8, 7, 5), [torch.randn(11, 6)], stages=stages, microbatches=2, **options)
    assert [ranks_holding(plan, f"{i}.0.weight") for i in range(4)] == [[0, 1], [2, 3, 4], [1], [0, 4]]


def test_set_stage_survives_copying_and_saving_and_changes_nothing_eagerly(tmp_path):
    model, x = mlp(6, 8, 8, 4), torch.randn(5, 6)
    expected = model(x)
    for number, layer in enumerate(model):
        pc.set_stage(layer, 9, "cpu:99")
        pc.set_stage(layer, number, pc.placement("cpu", torch.arange(4).reshape(2, 2) + 4 * number))
    assert torch.equal(model(x), expected) and list(model.state_dict()) == list(mlp(6, 8, 8, 4).state_dict())
    torch.export.save(torch.export.export(copy.deepcopy(model), (x,)), tmp_path / "model.pt2")
    for source in (model, tmp_path / "model.pt2"):
        plan = pc.compile(source, (x,), sbp={"input": "S(0),B", "*.weight": "B,S(0)"}, microbatches=2)
        assert plan.output_layouts["output"].placement == pc.placement("cpu:8,9/10,11")
        assert ranks_holding(plan, "1.0.weight") == [4, 5, 6, 7]
        with pc.load(plan) as run:
            assert_matches(run(x), expected.detach())


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.join = nn.Bilinear(32, 32, 2)

    def forward(self, x):
        first = self.layers[0](x)
        return self.join(self.layers[2](self.layers[1](first)), first)


def test_a_value_that_skips_stages_goes_straight_there_in_bounded_buffers():
    options = {
        "stages": [f"cpu:{r}" for r in range(4)],
        "stage_of": {"join": 3, **{f"layers.{i}": i for i in range(3)}},
    }
    model, arenas = Skip(), []
    for count in (6, 12):
        plan = check(model, [torch.randn(4 * count, 32)], microbatches=count, **options)
        moves = {(boxing.before[:5], boxing.after[:5]) for boxing in plan.boxings}
        assert moves == {("cpu:0", "cpu:1"), ("cpu:1", "cpu:2"), ("cpu:2", "cpu:3"), ("cpu:0", "cpu:3")}
        arenas.append([program.arena for program in plan.manifest.entries[0].programs[:3]])
    assert arenas[0] == arenas[1]
    # Stage 0 holds a piece for each stage that it is ahead of stage 3, and the one that it is making.
    assert arenas[0][0] == 4 * (4 * 32 * 4)


@pytest.mark.parametrize(("batch", "count"), [(7, 3), (2, 3), (1, 4), (8, 4)])
def test_uneven_microbatches_and_mean_losses_are_exact(batch, count):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(6, 9, 4)

        def forward(self, x, labels, scale):
            logits = self.layers(x) * scale
            return (
                F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
                logits.transpose(0, 1).flatten(0, 1),
                logits.amax(0),
            )

    labels = torch.randint(4, (batch, 5)).masked_fill(torch.rand(batch, 5) < 0.4, -100)
    labels[0, 0] = 1
    check(
        Loss(), [torch.randn(batch, 5, 6), labels, torch.tensor(3.0)], stages=["cpu:0", "cpu:1,2"], microbatches=count
    )


@pytest.mark.parametrize(
    "couple",
    [
        lambda x: x - x.mean(0),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0),
        lambda x: (x @ x.T) @ x,
        lambda x: x[x[:, 0].argsort()],
    ],
)
def test_rows_that_depend_on_each_other_are_computed_correctly(couple):
    class Coupled(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = mlp(6, 6, 6), mlp(6, 6, 3)

        def forward(self, x):
            return self.after(couple(self.before(x)))

    check(
        Coupled(),
        [torch.randn(7, 6)],
        stages=["cpu:0", "cpu:1"],
        stage_of={"*.0": 0, "*e.1": 1, "after.1": 1},
        microbatches=3,
    )


def test_random_values_and_state_do_not_depend_on_the_pipeline():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout())
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            y = self.layers(x)
            self.total += y.sum(0)
            return y + self.total

    model, x, results = Noisy(), torch.randn(7, 6), []
    for options in ({}, {"stages": ["cpu:0", "cpu:1,2"], "microbatches": 3}):
        with pc.load(pc.compile(model, (x,), **options), seed=5) as run:
            results.append([run(x), run(x), torch.from_numpy(run.state_dict()["total"])])
    assert_matches(*results)


def small_gpt2():
    config = transformers.GPT2Config(
        n_layer=4, n_embd=48, n_head=4, vocab_size=101, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


GPT2_ON_EIGHT_RANKS = {
    "stages": ["cpu:0,1/2,3", "cpu:4,5/6,7"],
    "stage_of": {"*.w?e": 0, "*.h.[01]": 0, "*.h.[23]": 1},
    "sbp": {
        "input_ids": "S(0),B",
        "attention_mask": "S(0),B",
        "*.c_attn.weight": "B,S(1)",
        "*.c_fc.weight": "B,S(1)",
        "*.c_proj.weight": "B,S(0)",
    },
    "microbatches": 2,
}


def test_gpt2_on_two_stages_of_data_and_tensor_parallelism_with_one_tied_embedding():
    model = small_gpt2()
    inputs = {
        "input_ids": torch.randint(101, (8, 9)),
        "attention_mask": (torch.arange(9) < torch.arange(2, 10)[:, None]).long(),
    }
    plan = pc.compile(model, (), inputs, **GPT2_ON_EIGHT_RANKS)
    with pc.load(plan) as run, torch.no_grad():
        assert_matches(run(**inputs)["logits"], model(**inputs).logits)
        assert_matches(run.state_dict()["lm_head.weight"], model.lm_head.weight.detach(), 0)
    assert sum(boxing.kind == "all-reduce" for boxing in plan.boxings) == 2 * 4 * 2
    assert sum("wte" in shard.tensor.name or "lm_head" in shard.tensor.name for shard in plan.manifest.shards) == 1


def test_the_automatic_cut_balances_time_and_obeys_the_memory_limit():
    model, x = mlp(*[256] * 7), torch.randn(64, 256)
    plan = check(model, [x], stages=["cpu:0", "cpu:1", "cpu:2"], microbatches=2)
    assert [ranks_holding(plan, f"{i}.0.weight") for i in range(6)] == [[0], [0], [1], [1], [2], [2]]
    assert "Stages: 3; microbatches: 2\n  stage 0  cpu:0  0.0 ... 1.0\n  stage 1  cpu:1  2.0 ... 3.0" in plan.explain()

    # The table is large and quick, so time alone would put half of the layers beside it.
    model, ids = nn.Sequential(nn.Embedding(1024, 256), *mlp(*[256] * 5)), torch.randint(1024, (8,))
    assert ranks_holding(check(model, [ids], stages=["cpu:0", "cpu:1"]), "2.0.weight") == [0]
    plan = check(model, [ids], stages=["cpu:0", "cpu:1"], memory_limit="1.4 MiB")
    assert ranks_holding(plan, "2.0.weight") == [1] and max(plan.peak_bytes.values()) <= 1.4 * 2**20
    with pytest.raises(pc.CompileError, match=r"no cut into 2 stages .* 900.0 KiB: the best needs about 1.0 MiB"):
        pc.compile(model, (ids,), stages=["cpu:0", "cpu:1"], memory_limit="900KiB")


def test_the_automatic_cut_leaves_a_norm_whole():
    """The slowest stage would be faster with half of the norm on each side."""
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    plan = pc.compile(model, (torch.randn(256, 64),), stages=["cpu:0", "cpu:1"])
    homes = [part.placement for part in plan.manifest.entries[0].overview.parts if part.module == "1"]
    assert len(homes) == 1


def small_resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[2] * 4, layer_type="basic"
    )
    return transformers.ResNetModel(config).eval()


def test_a_resnet_is_cut_into_one_stage():
    model, x = small_resnet(), torch.randn(2, 3, 32, 32)
    plan = pc.compile(model, (x,), stages=["cpu:3"])
    with pc.load(plan) as run, torch.no_grad():
        assert_matches(run(x), dict(model(x)))
    assert list(plan.weight_bytes) == [3] and not plan.boxings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage_of": {"0": 0}}, "`stage_of` needs `stages`"),
        ({"stages": "cpu:0,1"}, "`stages` must be a list"),
        ({"stages": ["cpu:0"], "stage_of": {"7": 0}}, "glob '7' matches no module"),
        ({"stages": ["cpu:0"], "stage_of": {"1": 1}}, "names stage 1, but `stages` has only 1"),
        ({"stages": ["cpu:0", "cpu:1"], "stage_of": {"?": 0, "1": 1}}, "disagree on `1`"),
        ({"stages": ["cpu:0"], "stage_of": lambda node: "first"}, "a stage id is a whole number"),
        ({"microbatches": 0}, "`microbatches` must be"),
        ({"memory_limit": "lots"}, "`memory_limit` must be"),
        ({"memory_limit": 100}, "over the memory limit of 100 B"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(mlp(3, 3, 3), (torch.ones(2, 3),), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(2**17 + 3,), (515, 256), (515, 257)])
def test_large_pieces_arrive_whether_or_not_they_are_whole_cache_lines(shape, dtype):
    x = torch.randint(9, shape).to(dtype)
    check(lambda x: pc.to_global(x - x.amax(-1, keepdim=True), "cpu:1") + 1, [x], tolerance=0, threads=(1, 4))
