"""Tiny language models and tokenizers, which need no download."""

import tokenizers
import torch
import transformers

SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.4, "max_position_embeddings": 32}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def small_model(kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def word_tokenizer(**options):
    words = ["<unk>", "<s>", "</s>", *(f"w{n}" for n in range(3, 64))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names | options)


@torch.no_grad()
def last_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
