"""Trains a classifier whose class weights are split over the ranks, each of which samples its own classes (partial FC).

A rank scores the batch against the classes of its own that occur in it, and against a random choice of the others.
The softmax runs over what all ranks chose. No rank ever holds all the class weights, or their gradient.
"""

import torch
from torch import nn
from torch.nn import functional

import placedc as pc

MESH = pc.placement("cpu", [0, 1])
CLASSES, FEATURES, BATCH = 1000, 32, 64
SAMPLED = 128  # for each rank; no fewer than BATCH, so that every label's class is among them
SCALE = 16


def sampled_scores(
    features: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, classes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """On one rank, with its own `classes`: the scores of those that it samples, and of each label that it has."""
    is_label = labels[:, None] == classes
    chosen = (torch.rand(classes.shape) + is_label.any(0)).topk(SAMPLED).indices
    scores = SCALE * features @ functional.normalize(weights[chosen]).T
    return scores, (scores * is_label[:, chosen]).sum(1)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Linear(FEATURES, FEATURES)
        self.weights = nn.Parameter(torch.randn(CLASSES, FEATURES) * 0.1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        on_each_rank = pc.local_map(sampled_scores, MESH, ["B", "B", "S(0)", "S(0)"], ["S(1)", "P"])
        scores, right = on_each_rank(self.embed(x), labels, self.weights, torch.arange(CLASSES))
        return (scores.logsumexp(1) - right).mean()

    def embed(self, x: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.backbone(x))


def main(steps: int = 400) -> float:
    """Gives the accuracy over all classes, on fresh samples."""
    torch.manual_seed(0)
    model, centres = Classifier(), torch.randn(CLASSES, FEATURES)

    def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.randint(CLASSES, (count,))
        return centres[labels] + 0.3 * torch.randn(count, FEATURES), labels

    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    sbp = {"x": "S(0)", "labels": "S(0)", "weights": "S(0)"}
    plan = pc.compile_training(model, samples(BATCH), optimizer=optimizer, placement=MESH, sbp=sbp)
    with pc.load(plan, seed=0) as run:
        for step in range(steps):
            loss = run(*samples(BATCH))
            if step % 50 == 0:
                print(f"step {step:3}: loss {loss:.3f}")
        model.load_state_dict({name: torch.from_numpy(x) for name, x in run.state_dict().items()})
    x, labels = samples(2000)
    return ((model.embed(x) @ functional.normalize(model.weights).T).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy over all {CLASSES} classes: {main():.1%}")
