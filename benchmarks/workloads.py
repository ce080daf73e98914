"""The models and shapes that are timed. Every contender builds the same ones from here."""

from dataclasses import dataclass, field

import torch
import transformers

BERT_SPLITS = {
    "*.attention.self.*.weight": "S(0)",
    "*.intermediate.dense.weight": "S(0)",
    "*.output.dense.weight": "S(1)",
}
GPT2_SPLITS = {"*.wte.weight": "S(0)", "*.c_attn.weight": "S(1)", "*.c_fc.weight": "S(1)", "*.c_proj.weight": "S(0)"}
VIT_SPLITS = {"*.[qkv]_proj.weight": "S(0)", "*.o_proj.weight": "S(1)", "*.fc1.weight": "S(0)", "*.fc2.weight": "S(1)"}


class Text(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


class Image(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values)[0]


@dataclass(frozen=True)
class Workload:
    hub_id: str
    auto_class: str
    shape: tuple[int, ...]  # batch x tokens, or that of an image
    splits: dict[str, str] = field(default_factory=dict)  # for tensor parallelism

    def model(self) -> torch.nn.Module:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        stock = getattr(transformers, self.auto_class).from_pretrained(self.hub_id, dtype=torch.float32)
        return (Text if len(self.shape) == 2 else Image)(stock).eval().requires_grad_(False)

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """Masks are all ones, so that no contender can skip any work."""
        generator = torch.Generator().manual_seed(0)
        if len(self.shape) == 2:
            return torch.randint(1000, 20000, self.shape, generator=generator), torch.ones(self.shape, dtype=torch.long)
        return (torch.randn(self.shape, generator=generator),)


class Embedder(Text):
    def forward(self, input_ids, attention_mask):
        total = (super().forward(input_ids, attention_mask) * attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(total, dim=-1)


class EachRequest(torch.nn.Module):
    def __init__(self, embedder):
        super().__init__()
        self.embedder = embedder

    def forward(self, *requests):
        return torch.cat([self.embedder(*request) for request in requests])


class MixedRequests(Workload):
    """24 padded requests of 1 to 32 texts, whose lengths are log-normal. `shape` bounds them."""

    def model(self) -> torch.nn.Module:
        return EachRequest(Embedder(super().model().model)).eval()

    def inputs(self):
        generator, (most_texts, most_tokens), requests = torch.Generator().manual_seed(0), self.shape, []
        for count in torch.linspace(1, most_texts, 24).round().int().tolist():
            lengths = (40 * (0.8 * torch.randn(count, generator=generator)).exp()).clamp(4, most_tokens).long()
            mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
            requests.append((torch.randint(1000, 20000, mask.shape, generator=generator) * mask, mask))
        return tuple(requests)


MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
WORKLOADS = {
    "minilm-1x32": Workload(MINILM, "AutoModel", (1, 32), BERT_SPLITS),
    "minilm-8x128": Workload(MINILM, "AutoModel", (8, 128), BERT_SPLITS),
    "minilm-mixed": MixedRequests(MINILM, "AutoModel", (32, 256)),
    "bert-1x128": Workload(BERT, "AutoModel", (1, 128), BERT_SPLITS),
    "bert-8x128": Workload(BERT, "AutoModel", (8, 128), BERT_SPLITS),
    "gpt2-1x128": Workload("openai-community/gpt2", "AutoModelForCausalLM", (1, 128), GPT2_SPLITS),
    "vit-base": Workload(
        "google/vit-base-patch16-224", "AutoModelForImageClassification", (1, 3, 224, 224), VIT_SPLITS
    ),
    "resnet-50": Workload("microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
}
