"""Models from transformers with random weights, each with a function that draws its inputs."""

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
