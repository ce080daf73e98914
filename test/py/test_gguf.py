"""GGUF files. Those in test/samples/gguf are from llama.cpp's own tools: see scripts/write_gguf_samples.py."""

import numpy as np
import pytest
from write_gguf_samples import ARCHITECTURES, SAMPLES, TOKENS, small_tokenizer

from placedc.frontend.gguf.blocks import KINDS
from placedc.frontend.gguf.file import GgufFile
from placedc.frontend.gguf.model import dequantized_model, model_of
from placedc.frontend.gguf.tokenizer import tokenizer_of
from text_models import last_logits

MIXED = SAMPLES / "mixed.gguf"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_file_gives_the_model_that_it_was_converted_from(kind):
    model = dequantized_model(GgufFile(SAMPLES / f"{kind}.gguf"))
    np.testing.assert_allclose(
        last_logits(model, list(range(TOKENS))), np.load(SAMPLES / "logits.npz")[kind], atol=1e-5
    )


def test_the_blocks_of_each_type_keep_their_values():
    file = GgufFile(MIXED)
    matrices = [x for x in model_of(file)[1].values() if len(x.shape) == 2]
    assert {file.tensors[x.name].kind for x in matrices} == set(KINDS)
    for matrix in matrices:
        blocks = matrix.quantized(slice(3, 70))
        assert np.array_equal(blocks.format.dequantize(blocks.words), matrix[:, :][3:70])
        assert blocks.words[0].nbytes <= 1.1 * file.tensors[matrix.name].row_bytes


def test_the_tokenizer_and_its_template():
    ours, original = tokenizer_of(GgufFile(MIXED)), small_tokenizer()
    text = "then the   12 models<|im_end|> read\n\n  tokens: \N{SNOWMAN}"
    assert ours.encode(text) == original.encode(text)
    assert ours.decode(ours.encode(text)) == text
    messages = [{"role": "user", "content": "the one"}]
    assert ours.apply_chat_template(messages) == original.apply_chat_template(messages)
