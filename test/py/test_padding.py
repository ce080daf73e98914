"""`padding=`: real tokens get what they get without it, and padded ones are not computed."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import placedc as pc
from compare import assert_matches

SIZES = [{0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=40)}] * 2
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 24}


def batch(*lengths, left=False):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 50, mask.shape), mask.flip(1) if left else mask


class Model(nn.Module):
    def __init__(self, body, function):
        super().__init__()
        self.body, self.function = body, function

    def forward(self, ids, mask):
        return self.function(self.body, ids, mask)


def products(plan):
    """The operations of each matmul and attention, as text."""
    return [(kernel.cost.extents or ["static"])[0] for kernel in plan.manifest.cpu.kernels if kernel.cost.flops]


def pooled(bert, ids, mask):
    hidden, first = bert(ids, mask, return_dict=False)
    weights = mask[..., None].float()
    return hidden, first, (hidden * weights).sum(1) / weights.sum(1)


@pytest.mark.parametrize("options", [{}, {"placement": "cpu:0,1", "sbp": {"ids": "S(0)", "mask": "S(0)"}}])
def test_an_encoder_gives_its_real_tokens_and_zeros(options):
    model = Model(transformers.BertModel(transformers.BertConfig(**SMALL)), pooled).eval()
    plan = pc.compile(model, batch(5, 3), dynamic_shapes=SIZES, padding="mask", **options)
    assert not any("length" in flops for flops in products(plan))
    with pc.load(plan) as run:
        for ids, mask in (batch(7, 1, 4), batch(1), batch(*[40] * 8), batch(3, 37)):
            hidden, *others = model(ids, mask)
            assert_matches(run(ids, mask), [x.detach() for x in (hidden * mask[..., None], *others)])
        with pytest.raises(pc.InputError, match="marks as padding"):  # where the class token should be
            run(*batch(4, 2, left=True))


def test_a_decoder_is_padded_on_either_side(device):
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1, use_cache=False))
    model = Model(llama, lambda body, ids, mask: body(ids, mask).logits).eval()
    plan = pc.compile(model, batch(6, 2, 3), padding="mask", placement=f"{device}:0")
    with pc.load(plan) as run, torch.no_grad():
        for ids, mask in (batch(6, 2, 3), batch(1, 6, 4, left=True)):
            assert_matches(run(ids, mask), model(ids, mask) * mask[..., None])


def own_loss(body, ids, mask):
    logits, labels = body(ids, mask).logits[:, :-1], ids.masked_fill(mask == 0, -100)[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_head=2, n_layer=1, use_cache=False, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def classifier():
    config = transformers.BertConfig(**SMALL, attn_implementation="eager", hidden_dropout_prob=0)
    config.attention_probs_dropout_prob = 0
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(
    ("make", "loss", "is_all_packed"),
    [
        (
            gpt2,
            lambda body, ids, mask: body(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss,
            True,
        ),
        pytest.param(
            gpt2,
            lambda body, ids, mask: own_loss(lambda *x: body(x[0], attention_mask=x[1]), ids, mask),
            False,
            marks=pytest.mark.long,
        ),
        (classifier, lambda body, ids, mask: body(ids, mask, labels=ids[:, 0] % 2).loss, False),
    ],
)
def test_training_follows_pytorch(make, loss, is_all_packed):
    model = Model(make(), loss)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.5)
    plan = pc.compile_training(model, batch(6, 3, 4), optimizer=optimizer, padding="mask")
    assert all("tokens" in flops for flops in products(plan)) == is_all_packed
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    with pc.load(plan) as run:
        for inputs in (batch(6, 3, 4), batch(2, 6, 6), batch(5, 2, 6)):
            optimizer.zero_grad()
            (expected := twin(*inputs)).backward()
            optimizer.step()
            assert_matches(run(*inputs), expected.detach())


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, mask: layer(x).mean(1),
        lambda layer, x, mask: layer(x).cumsum(1),
        lambda layer, x, mask: F.scaled_dot_product_attention(*[layer(x)[:, None]] * 3),
    ],
)
def test_reading_padding_unmasked_is_refused_with_its_line(function):
    with pytest.raises(pc.CompileError, match=r"(?s)test_padding.py:\d+.*marks as padding"):
        pc.compile(Model(nn.Linear(4, 4), function), (torch.randn(2, 5, 4), torch.ones(2, 5)), padding="mask")


def softmax_pooling(layer, x, mask):
    return (layer(x).masked_fill(mask[..., None] == 0, -1e9).softmax(1) * layer(x)).sum(1)


def strictly_causal(layer, x, mask):
    is_open = mask[:, None, None].bool() & torch.ones(5, 5, dtype=torch.bool).tril(-1)
    return F.scaled_dot_product_attention(*[layer(x)[:, None]] * 3, torch.where(is_open, 0, -1e9))


@pytest.mark.parametrize("function", [softmax_pooling, strictly_causal])
def test_a_softmax_that_masks_everything_would_read_padding(function):
    x, mask = torch.randn(2, 5, 4), batch(5, 0)[1]
    model = Model(nn.Linear(4, 4), function)
    with pc.load(pc.compile(model, (x, mask), padding="mask")) as run, pytest.raises(pc.InputError, match="as padding"):
        run(x, mask)


def test_the_best_real_position_is_found():
    model = Model(nn.Linear(4, 1), lambda layer, x, mask: layer(x)[..., 0].masked_fill(mask == 0, -torch.inf).argmax(1))
    x, mask = torch.randn(3, 5, 4), batch(5, 1, 3, left=True)[1]
    with pc.load(pc.compile(model, (x, mask), padding="mask")) as run:
        assert run(x, mask).equal(model(x, mask))
