"""Weights that go from a checkpoint to a plan a piece at a time, under the names that transformers saves."""

import os
import shutil
import threading
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import placedc as pc
from placedc.cli.main import main
from placedc.frontend.pretrained import load_model
from placedc.plan import lazy_array
from placedc.plan.checkpoint_file import Folder
from placedc.plan.lazy_array import read_whole
from placedc.plan.safetensors_file import SafetensorsFile
from placedc.runtime.state.weights import shards_from
from text_models import last_logits, small_model, word_tokenizer

TOKENS = [1, 5, 9, 20]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(4000, 256), nn.Linear(256, 1536), nn.Linear(1536, 250)
        self.matrix, self.gain = nn.Parameter(torch.randn(250, 210)), nn.Parameter(torch.tensor(2.0))

    def forward(self, ids):
        return self.down(self.up(self.table(ids)).relu()) @ self.matrix * self.gain


@pytest.mark.parametrize("precision", [pytest.param(None, marks=pytest.mark.long), "int4"])
def test_a_streamed_plan_is_the_one_that_the_whole_model_gives(precision, tmp_path, monkeypatch):
    real, file, ids = Layers().bfloat16(), tmp_path / "weights.safetensors", torch.arange(3)
    safetensors.torch.save_file(real.state_dict(), file)
    splits = {"up.weight": pc.split(0, outer=3), "down.weight": "S(1)", "matrix": "S(1)"}
    options = {"placement": "cpu:0,1", "sbp": splits, "precision": precision}
    whole = pc.compile(real.float(), ids, **options)
    monkeypatch.setattr(lazy_array, "SLAB_ELEMENTS", 15000)
    plan = pc.compile(real.to("meta"), ids, weights=file, **options)
    file.unlink()
    tracemalloc.start()
    plan.save(tmp_path / "plan")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4000 * 256  # a quarter of the largest weight
    np.testing.assert_equal(pc.Plan.open(tmp_path / "plan").stored, whole.stored)
    with pc.load(plan) as streamed, pc.load(whole) as run:
        assert torch.equal(streamed(ids), run(ids))
        run.save_state(tmp_path / "checkpoint")
        with (folder := Folder(tmp_path / "checkpoint")).reading() as index:
            np.testing.assert_equal(
                {x.name: read_whole(folder.tensor(index, x)) for x in index.tensors}, run.state_dict()
            )
    os.mkfifo(tmp_path / "pipe")
    (writer := threading.Thread(target=plan.save, args=[tmp_path / "pipe"])).start()
    assert (tmp_path / "pipe").read_bytes() == (tmp_path / "plan").read_bytes()
    writer.join()


def test_a_process_reads_only_its_own_slices(tmp_path, monkeypatch):
    model, file, counts = nn.Linear(512, 64, bias=False), tmp_path / "weights.safetensors", []
    safetensors.torch.save_file(model.state_dict(), file)
    plan = pc.compile(model, torch.ones(2, 512), placement="cpu:0,1,2,3", sbp={"weight": "S(1)"}, weights=file)
    monkeypatch.setattr(SafetensorsFile, "read", lambda _, offsets, rows: counts.append(rows.size))
    shards_from(file, plan.manifest, [2], {})
    assert sum(counts) == model.weight.nbytes // 4
    monkeypatch.undo()
    with file.open("ab") as changed:
        changed.write(b" ")
    with pytest.raises(pc.PlacedError, match="was written to"):
        plan.save(tmp_path / "plan")
    assert list(tmp_path.iterdir()) == [file]


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model, folder = small_model("mixtral", num_local_experts=3), tmp_path_factory.mktemp("mixtral")
    model.save_pretrained(folder, max_shard_size="6KB")
    return model, folder, pc.compile_generator(folder, word_tokenizer(), chunk_sizes=())


def test_weights_are_a_folder_an_index_a_hub_id_or_a_state_dict(mixtral, tmp_path, monkeypatch):
    def download(repository, name):
        if repository != "some/model" or not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return folder / name

    (model, folder, plan), bare = mixtral, tmp_path / "plan"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    plan.save(bare, weights=False)
    with pytest.raises(pc.PlanError, match="has no values for its weights"):
        pc.load(bare)
    for weights in (None, folder, folder / "model.safetensors.index.json", "some/model", model.state_dict()):
        with pc.load_generator(plan if weights is None else bare, weights=weights) as generator:
            np.testing.assert_allclose(generator.logits(TOKENS), last_logits(model, TOKENS), atol=1e-4)


@pytest.mark.long
def test_the_command_takes_a_config_from_one_place_and_weights_from_another(mixtral, tmp_path):
    model, folder, _ = mixtral
    for part in (model.config, word_tokenizer()):
        part.save_pretrained(tmp_path)
    assert main(["compile", f"hf:{tmp_path}", "--weights", str(folder), "-o", str(tmp_path / "plan")]) == 0
    with pc.load_generator(tmp_path / "plan") as generator:
        np.testing.assert_allclose(generator.logits(TOKENS), last_logits(model, TOKENS), atol=1e-4)


def test_what_is_missing_is_named_and_nothing_changes(mixtral, tmp_path):
    model, folder, plan = mixtral
    shutil.copytree(folder, tmp_path / "partial")
    (shard := max((tmp_path / "partial").glob("*.safetensors"))).unlink()
    saved = {
        name: x * 2 for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()
    }
    del saved[expert := "model.layers.0.block_sparse_moe.experts.1.w3.weight"]
    with pc.load(plan) as run:
        for weights, message in [
            (tmp_path / "partial", f"the shard {shard.name} is missing"),
            (saved, f"the weights lack {expert}"),
            (saved | {expert: torch.ones(2)}, rf"{expert} has the shape \[2\]"),
        ]:
            with pytest.raises(pc.PlanError, match=message):
                run.load_state_dict(weights)
        np.testing.assert_equal(run.state_dict(), {name: x.numpy() for name, x in model.state_dict().items()})


def test_a_base_models_checkpoint_fills_the_model_with_a_head(tmp_path):
    model, ids = small_model("gpt2"), torch.tensor([TOKENS])
    model.transformer.save_pretrained(tmp_path)
    expected = model(ids).logits
    model.to("meta").tie_weights()
    with pc.load(pc.compile(model, ids), weights=tmp_path) as run:
        torch.testing.assert_close(run(ids)["logits"], expected)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.norm = small_model(num_hidden_layers=0).model, nn.LayerNorm(16)
        nn.init.normal_(self.norm.weight)

    def forward(self, ids):
        return self.norm(self.backbone.norm(self.backbone.embed_tokens(ids)))


def test_a_wrappers_weight_is_not_taken_for_one_of_its_models(tmp_path):
    model, ids = Wrapper(), torch.tensor([TOKENS])
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pc.load(pc.compile(model, ids), weights=tmp_path) as run:
        torch.testing.assert_close(run(ids), model(ids))
        with pytest.raises(pc.PlanError, match=r"the weights lack norm\.weight"):
            run.load_state_dict(small_model().state_dict())


def test_weights_that_only_the_config_ties_stay_apart(tmp_path):
    model = small_model()
    model.save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path, tie_word_embeddings=True).save_pretrained(tmp_path)
    loaded, weights = load_model(tmp_path, text_only=False)
    assert loaded.lm_head.weight is not loaded.model.embed_tokens.weight
    np.testing.assert_equal(read_whole(weights["lm_head.weight"]), model.lm_head.weight.detach().numpy())


def test_a_model_that_a_static_cache_spoils_is_refused_without_its_weights():
    config = transformers.GPTNeoConfig(
        vocab_size=64, hidden_size=128, num_layers=2, attention_types=[[["global", "local"], 1]], window_size=8
    )
    with torch.device("meta"):
        model = transformers.GPTNeoForCausalLM(config).eval()
    with pytest.raises(pc.CompileError, match="other logits with transformers' static cache"):
        pc.compile_generator(model, word_tokenizer(), cache_length=32)
