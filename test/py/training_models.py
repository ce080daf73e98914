"""Small models that return their loss, and the comparison of a plan's training with eager PyTorch's."""

import copy

import torch
from torch import nn
from torch.nn import functional

import placedc as pc

MEGATRON = {"*.qkv.weight": "S(0)", "*.up.weight": "S(0)", "*.out.weight": "S(1)", "*.down.weight": "S(1)"}


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        # The gradient of a key's bias is rounding noise, which Adam would blow up to full steps.
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.before_attention(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        dropout = self.dropout * self.training
        attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        x = x + functional.dropout(self.out(attended.transpose(1, 2).flatten(2)), dropout)
        return x + self.down(functional.gelu(self.up(self.before_mlp(x))))


class Gpt(nn.Module):
    def __init__(self, vocabulary=23, length=6, width=16, heads=2, layers=2, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.1)

    def forward(self, ids, labels):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def token_batches(steps, batch=7, length=6, vocabulary=23):
    """Rows have different numbers of counted labels."""
    counted = torch.arange(length) <= torch.arange(batch)[:, None] % length
    pairs = torch.randint(vocabulary, (steps, 2, batch, length))
    return [(ids, torch.where(counted, labels, -100)) for ids, labels in pairs]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*self._layer(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(*self._layer(8, 12, 3, 2), nn.ReLU(), *self._layer(12, 12, 3))
        self.shortcut = nn.Sequential(*self._layer(8, 12, 1, 2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5))

    @staticmethod
    def _layer(inputs, outputs, taps, stride=1):
        return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, images, labels):
        x = self.stem(images)
        return functional.cross_entropy(self.head((self.branch(x) + self.shortcut(x)).relu()), labels)


def image_batches(steps):
    return [(torch.randn(7, 3, 12, 12), torch.randint(5, (7,))) for _ in range(steps)]


class Loss(nn.Module):
    """A function of this module's parameters and submodules, and of the inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)

    def forward(self, x):
        return self.function(self, x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_eagerly(model, optimizer, batches, clip_grad_norm=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        if clip_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_grad_norm)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_state(state, model, tolerance):
    got = {name: torch.as_tensor(value) for name, value in state.items()}
    torch.testing.assert_close(got, dict(model.state_dict()), rtol=tolerance, atol=tolerance)


def check_training(model, batches, optimizer=sgd, tolerance=1e-4, **options):
    """Compiles, trains and compares the losses and the last weights. Gives the plan."""
    model = copy.deepcopy(model)
    stepper = optimizer(model)
    plan = pc.compile_training(model, batches[0], optimizer=stepper, **options)
    expected = train_eagerly(model, stepper, batches, options.get("clip_grad_norm"))
    with pc.load(plan) as run:
        losses = torch.stack([run(*batch) for batch in batches])
        torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance)
        assert_same_state(run.state_dict(), model, tolerance)
    return plan
