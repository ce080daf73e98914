"""Models from transformers with random weights, each with a function that draws its inputs."""

import numpy as np
import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def tokens(batch, length, vocabulary=30000):
    return lambda call: (torch.randint(vocabulary, (batch, length)),)


def language_model(name, batch, length=128):
    import transformers

    if name == "gpt2":
        model, field = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), "logits"
    else:
        small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        config = transformers.BertConfig(**(small if name == "minilm" else {}))
        model, field = transformers.BertModel(config, add_pooling_layer=False), "last_hidden_state"
    return Function(lambda ids, model: model(ids)[field], model=model), tokens(batch, length)


def gpt2_loss(batch, length):
    import transformers

    config = transformers.GPT2Config(use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = transformers.GPT2LMHeadModel(config)
    return Function(lambda ids, model: model(ids, labels=ids).loss, model=model), tokens(batch, length)


def llama(length, layers=16, width=2048, heads=32, vocabulary=128256):
    """By default it has the shape of Llama-3.2-1B."""
    import transformers

    config = transformers.LlamaConfig(
        **{"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": heads // 4},
        **{"vocab_size": vocabulary, "tie_word_embeddings": True, "max_position_embeddings": 131072},
    )
    return transformers.LlamaForCausalLM(config), tokens(1, length, vocabulary)


def resnet(batch):
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return Function(lambda x, model: model(x).logits, model=model), lambda call: (torch.randn(batch, 3, 224, 224),)


def random_numbers(format_, rows, depth, rng):
    """They reach the ends of every range."""
    subscales = (-15, 17) if format_.fits_byte else (-128, 128)
    limits = {"codes": (0, 2**format_.bits), "subscales": subscales, "minimums": (0, 64)}
    return {
        name: rng.integers(*limits[name], shape) if name in limits else rng.normal(size=shape).astype(np.float16)
        for name, shape in ((field.name, (rows, depth // field.span)) for field in format_.fields)
    }


class RandomBlocks:
    """A weight that comes in blocks, as a GGUF file's does."""

    def __init__(self, format_, shape, rng):
        self.narrow_form, self.shape = format_, shape
        self._words = format_.pack(random_numbers(format_, *shape, rng))

    def words(self, rows):
        return self._words[rows]

    def __getitem__(self, box):
        return self.narrow_form.dequantize(self._words)[box]
