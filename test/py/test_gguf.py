"""GGUF files. Those in test/samples/gguf are from llama.cpp's own tools: see scripts/write_gguf_samples.py."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from write_gguf_samples import ARCHITECTURES, SAMPLES, TOKENS, small_tokenizer

import placedc as pc
from compare import assert_matches
from placedc.cli.main import main
from placedc.frontend.gguf.tokenizer import tokenizer_of
from placedc.frontend.pretrained import load_reference
from placedc.plan.gguf.blocks import KINDS
from placedc.plan.gguf.file import GgufFile
from placedc.plan.gguf.tensors import GgufTensors
from text_models import SMALL, last_logits, word_tokenizer

MIXED = SAMPLES / "mixed.gguf"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_file_gives_the_model_that_it_was_converted_from(kind):
    model = load_reference(SAMPLES / f"{kind}.gguf")
    np.testing.assert_allclose(
        last_logits(model, list(range(TOKENS))), np.load(SAMPLES / "logits.npz")[kind], atol=1e-5
    )


def test_the_blocks_of_each_type_keep_their_values():
    file = GgufFile(MIXED)
    matrices = [x for x in GgufTensors(file).values() if len(x.shape) == 2]
    assert {file.tensors[x.name].kind for x in matrices} == set(KINDS)
    for matrix in matrices:
        words = matrix.words(slice(3, 70))
        assert np.array_equal(matrix.narrow_form.dequantize(words), matrix[:, :][3:70])
        assert words[0].nbytes <= 1.1 * file.tensors[matrix.name].row_bytes


def test_the_tokenizer_and_its_template():
    ours, original = tokenizer_of(GgufFile(MIXED)), small_tokenizer()
    text = "then the   12 models<|im_end|> read\n\n  tokens: \N{SNOWMAN}"
    assert ours.encode(text) == original.encode(text)
    assert ours.decode(ours.encode(text)) == text
    messages = [{"role": "user", "content": "the one"}]
    assert ours.apply_chat_template(messages) == original.apply_chat_template(messages)


def test_qwen_joins_letters_and_accents():
    file = GgufFile(MIXED)
    file.settings["tokenizer.ggml.pre"] = "qwen2"
    tokenizer = tokenizer_of(file)
    assert tokenizer.encode("e\N{COMBINING ACUTE ACCENT}") == tokenizer.encode("\N{LATIN SMALL LETTER E WITH ACUTE}")


def stored_bytes(plan):
    """Of the matrices, over all ranks."""
    return sum(shard.stored_bytes for shard in plan.manifest.shards if shard.tensor.name in plan.manifest.encodings)


PLACEMENTS = ("cpu:0,1", "cpu:0,1,2", "cuda:0", "cuda:0,1")


@pytest.mark.long
@pytest.mark.parametrize("options", [*({"placement": x} for x in PLACEMENTS), {"stages": ["cpu:0", "cpu:1"]}], ids=str)
def test_a_quantised_file_keeps_its_values_under_any_layout(standin, options):
    reference, plan = load_reference(MIXED), pc.compile_generator(MIXED, gpu="sm_90", chunk_sizes=[8], **options)
    with pc.load(plan) as run:
        np.testing.assert_equal(run.state_dict(), {key: x.numpy() for key, x in reference.state_dict().items()})
    with pc.load_generator(plan) as generator:
        for tokens in (list(range(40, 48)), list(range(40, 49))):
            assert_matches(generator.logits(tokens), torch.from_numpy(last_logits(reference, tokens)), 3e-2)


def test_the_command_line(tmp_path, capsys):
    plan = str(tmp_path / "mixed.plan")
    assert (
        main(["compile", str(MIXED), "-o", plan, "--no-weights", "--cache-length", "24", "--placement", "cpu:0,1"]) == 0
    )
    assert stored_bytes(pc.Plan.open(plan)) <= 1.1 * MIXED.stat().st_size
    with pc.load(plan, weights=MIXED) as run:
        weights = run.state_dict()
        run.save_state(tmp_path / "state")
        run.load_state(tmp_path / "state")
        run.load_state_dict(weights)
        np.testing.assert_equal(run.state_dict(), weights)
        weights["lm_head.weight"][-1, -1] += 1
        with pytest.raises(pc.PlanError, match="takes only values in its format"):
            run.load_state_dict(weights)
    assert main(["generate", plan, "the model", "-n", "2", "--weights", str(MIXED)]) == 0
    assert main(["verify", str(MIXED), plan, "--weights", str(MIXED), "--tolerance", "1e-3"]) == 0
    assert "top-1 agreement" in capsys.readouterr().out
    # With the first norm turned to zeros, it is another model.
    changed = Path(shutil.copy(MIXED, tmp_path))
    next(x for x in gguf.GGUFReader(changed, "r+").tensors if x.name == "blk.0.attn_norm.weight").data[:] = 0
    assert main(["verify", str(changed), plan, "--weights", str(MIXED), "--tolerance", "1e-3"]) == 1


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "llama" else pytest.mark.long) for kind in ARCHITECTURES]
)
def test_16_bit_weights_stay_16_bits(kind):
    plan = pc.compile_generator(SAMPLES / f"{kind}.gguf", word_tokenizer(), chunk_sizes=[])
    matrices = [x.tensor for x in plan.manifest.shards if len(x.tensor.shape) == 2]
    assert {x.dtype.itemsize for x in matrices} == {2}
    with pc.load_generator(plan) as generator:
        expected = torch.from_numpy(np.load(SAMPLES / "logits.npz")[kind])
        assert_matches(generator.logits(list(range(TOKENS))), expected, 3e-2 if kind == "qwen3" else 1e-5)  # bf16


def setting(key, value):
    return struct.pack("<Q", len(key)) + key + struct.pack("<II", gguf.GGUFValueType.UINT32, value)


def retyped(data, kind):
    entry = b"attn_k.weight" + struct.pack("<IQQ", 2, 256, 128)
    return data.replace(entry + struct.pack("<I", gguf.GGMLQuantizationType.Q8_0), entry + struct.pack("<I", kind))


DAMAGE = {
    "does not start with 'GGUF'": lambda data: b"<html>" + data,
    "truncated, or a length": lambda data: data[:2000],
    "truncated, and ends before the tensor": lambda data: data[:-100],
    "version 1": lambda data: data[:4] + b"\1" + data[5:],
    "attn_k.weight of the type Q3_K": lambda data: retyped(data, gguf.GGMLQuantizationType.Q3_K),
    "unknown type 99": lambda data: retyped(data, 99),
    "architecture 'mamba'": lambda data: data.replace(b"llama", b"mamba"),
    "lacks the tensor blk.0.ffn_up.weight": lambda data: data.replace(b"ffn_up.", b"ffn_no."),
    "no place for, outpot.weight": lambda data: data.replace(b"\0output.weight", b"\0outpot.weight"),
    r"is \[256, 256\], and its settings say \[512, 256\]": lambda data: data.replace(
        setting(b"llama.feed_forward_length", 256), setting(b"llama.feed_forward_length", 512)
    ),
    "one of the 3 parts": lambda data: data.replace(setting(b"llama.vocab_size", 288), setting(b"split.count", 3)),
    "pre-tokenizer 'future'": lambda data: data.replace(b"smollm", b"future"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(DAMAGE[message](MIXED.read_bytes()))
    with pytest.raises(pc.CompileError, match=message):
        pc.compile_generator(tmp_path / "model.gguf")


def test_quantised_weights_are_not_rounded_again():
    with pytest.raises(pc.CompileError, match="quantised already"):
        pc.compile_generator(MIXED, precision="int4")


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"quant_method": "awq"}, "AWQ"), ({"quant_method": "gptq"}, "GPTQ"), ({"load_in_4bit": True}, "bitsandbytes")],
)
def test_other_quantised_checkpoints_are_refused(tmp_path, settings, name):
    transformers.LlamaConfig(**SMALL, quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(pc.CompileError, match=f"quantised with {name}"):
        pc.compile_generator(tmp_path)
