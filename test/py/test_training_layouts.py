"""Training under data, tensor and pipeline parallelism and ZeRO, its memory, and its checkpoints."""

import copy

import pytest
import torch
from small_gpt import MEGATRON
from torch import nn

import placedc as pc
from placedc.passes.pipeline.microbatch_order import SCHEDULES, task_times
from placedc.plan.program import Await, Run, Send
from training_models import (
    EVERYTHING,
    Loss,
    ResNet,
    adamw,
    assert_same_state,
    check_training,
    image_batches,
    sgd,
    tiny_gpt,
    token_batches,
)

PAIR = "cpu:0,1"


def mlp(layers=4, width=8):
    blocks = (nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(layers))
    return Loss(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*blocks))


def test_tensor_and_vocabulary_parallel_gpt():
    check_training(
        tiny_gpt(layers=1), token_batches(20), adamw, placement=PAIR, sbp={**MEGATRON, "tokens.weight": "S0"}
    )


@pytest.mark.long
def test_everything_at_once_in_one_process_and_under_mpi(tmp_path):
    model, batches = tiny_gpt(), token_batches(20)
    pc.set_checkpointing(model.blocks[0])
    check_training(model, batches, adamw, mpi_folder=tmp_path, **EVERYTHING)


@pytest.mark.parametrize(("device", "zero"), [("cpu", 0), ("cuda", 1)])
def test_gradients_travel_while_the_backward_pass_goes_on(device, zero, request, tmp_path):
    """The stand-in GPU does work as late as it may, so a wait for NCCL that is left out gives wrong weights."""
    options = {"placement": f"{device}:0,1,2", "sbp": {"x": "S0"}, "zero": zero}
    if device == "cuda":
        request.getfixturevalue("standin")
        options["gpu"] = "sm_80"
    plan = check_training(mlp(3, width=96), [(torch.randn(6, 96),)] * 3, mpi_folder=tmp_path, **options)
    steps = plan.manifest.entries[0].programs[0].steps
    meanwhile = [
        {
            later.module
            for later in steps[number : steps.index(Await(step.exchange, "receive"))]
            if isinstance(later, Run)
        }
        for number, step in enumerate(steps)
        if isinstance(step, Send) and step.pieces[0].size == 96 * 96 * 4 // 3
    ]
    assert "layers.1.0" in meanwhile[0] and any("layers.0.0" in modules for modules in meanwhile[1:])


def test_batch_norm_uses_the_whole_batch():
    check_training(ResNet(), image_batches(5), placement=PAIR, sbp={"images": "S0", "labels": "S0"}, zero=1)


@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_microbatches_with_uneven_labels_and_a_weight_tied_across_stages(microbatches):
    stage_of = {"tokens": 0, "positions": 0, "norm": 1, "head": 1}
    options = {"stages": ["cpu:0", "cpu:1"], "stage_of": stage_of, "microbatches": microbatches}
    plan = check_training(tiny_gpt(layers=0), token_batches(3), **options)
    assert ["tokens.weight", "head.weight"] in plan.manifest.weights.values()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(schedule):
    stages = ["cpu:0", "cpu:1"] * (2 if schedule == "interleaved" else 1)
    check_training(mlp(), [(torch.randn(7, 8),)] * 3, stages=stages, microbatches=4, schedule=schedule)


def test_a_loss_that_couples_the_microbatches():
    model = Loss(lambda m, x: ((y := m.layer(x)) @ y.T).logsumexp(0).sum().sqrt(), layer=nn.Linear(8, 3))
    check_training(model, [(torch.randn(5, 8),)] * 3, microbatches=2)


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 1), (2, 8), (4, 8), (4, 3), (5, 11)])
def test_timetables(stages, microbatches):
    def length(schedule, homes):
        spans = task_times(schedule, homes, microbatches)
        assert len(spans) == len(homes) * microbatches * (3 if schedule == "zero_bubble" else 2)
        return max(span.end for span in spans.values()) / (len(homes) // stages)

    homes = list(range(stages))
    assert length("gpipe", homes) == length("1f1b", homes) == 3 * (microbatches + stages - 1)
    zero_bubble, interleaved = length("zero_bubble", homes), length("interleaved", homes * 2)
    if microbatches >= stages > 1:
        assert zero_bubble < length("1f1b", homes)
    if microbatches % stages == 0:
        assert interleaved == 3 * (microbatches + (stages - 1) / 2)


def test_zero_shares_out_state_then_gradients_then_parameters():
    model, batches = mlp(layers=6, width=128), [(torch.randn(8, 128),)] * 3
    options = {"placement": "cpu:0,1,2,3", "sbp": {"x": "S0"}, "microbatches": 2, "clip_grad_norm": 0.01}
    plans = [check_training(model, batches, adamw, zero=zero, **options) for zero in range(4)]
    whole = sum(x.nbytes for x in model.parameters())
    assert [plan.weight_bytes[0] / whole for plan in plans] == pytest.approx([3, 1.5, 1.5, 0.75], abs=0.01)
    peaks = [plan.peak_bytes[0] for plan in plans]
    assert peaks == sorted(set(peaks), reverse=True)


def test_1f1b_holds_fewer_microbatches_than_gpipe():
    model, options = mlp(), {"stages": ["cpu:0", "cpu:1"], "microbatches": 8}
    gpipe, one_each = (
        pc.compile_training(model, torch.empty(4096, 8), optimizer=sgd(model), schedule=schedule, **options)
        for schedule in ("gpipe", "1f1b")
    )
    assert one_each.peak_bytes[1] < gpipe.peak_bytes[1] / 2


def test_dropout_masks_are_drawn_for_one_microbatch_at_a_time():
    model, x = mlp(layers=1, width=64), torch.randn(512, 64)
    model.layers.extend(nn.Dropout(0.1) for _ in range(4))
    whole, pieces = (pc.compile_training(model, x, optimizer=sgd(model), microbatches=count) for count in (1, 8))
    with pc.load(whole, seed=1) as first, pc.load(pieces, seed=1) as second:
        torch.testing.assert_close([second(x) for _ in range(2)], [first(x) for _ in range(2)])
    assert pieces.peak_bytes[0] < whole.peak_bytes[0] / 2


def test_stages_that_each_make_their_own_mask():
    def loss(m, x):
        mask = (x > 0).float()
        return (m.second(m.first(x) * mask) * mask).sin().sum()

    model, options = Loss(loss, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), {"stages": ["cpu:0", "cpu:1"]}
    check_training(model, [(torch.randn(5, 4),)] * 2, stage_of={"first": 0, "second": 1}, microbatches=2, **options)


def test_checkpointing_saves_memory_and_replays_dropout():
    def block():
        return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.3), nn.Linear(64, 8))

    kept = Loss(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*(block() for _ in range(4))))
    recomputed, x = copy.deepcopy(kept), torch.randn(256, 8)
    for layer in recomputed.layers:
        pc.set_checkpointing(layer)
    plans = [pc.compile_training(model, x, optimizer=sgd(model)) for model in (kept, recomputed)]
    with pc.load(plans[0], seed=3) as first, pc.load(plans[1], seed=3) as second:
        torch.testing.assert_close([second(x) for _ in range(3)], [first(x) for _ in range(3)])
        torch.testing.assert_close(second.state_dict(), first.state_dict())
    assert plans[1].peak_bytes[0] < plans[0].peak_bytes[0] / 2


def test_resumes_bit_for_bit_and_under_another_layout(tmp_path):
    model, batches = mlp(layers=2), [(torch.randn(6, 8),) for _ in range(6)]
    model.layers.insert(1, nn.Dropout(0.25))
    sharded, staged = (
        pc.compile_training(model, batches[0], optimizer=adamw(model), **options)
        for options in (
            {"placement": PAIR, "sbp": {"x": "S0"}, "zero": 3},
            {"stages": ["cpu:0", "cpu:1"], "microbatches": 2},
        )
    )
    with pc.load(sharded) as run:
        run.set_learning_rate(0.02)
        list(run.stream(batches[:3]))
        run.save_state(tmp_path)
        expected = list(run.stream(batches[3:]))
        model.load_state_dict({name: torch.as_tensor(x) for name, x in run.state_dict().items()})
    for plan, tolerance in ((sharded, 0), (staged, 1e-5)):
        with pc.load(plan) as run:
            run.load_state(tmp_path)
            torch.testing.assert_close(list(run.stream(batches[3:])), expected, rtol=tolerance, atol=0)
            assert_same_state(run.state_dict(), model, tolerance)
