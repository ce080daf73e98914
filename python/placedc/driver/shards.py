"""Numbers the shards that a plan stores. Ranks that hold the same elements share one."""

from collections.abc import Hashable, Iterable, Mapping

from placedc.frontend.importer import Weight
from placedc.layout import Layout, Placement
from placedc.plan.encoding import Encoding
from placedc.plan.manifest import Entry, PlacedTensor, Shard
from placedc.plan.packing import Packing


def stored_weights(weights: Mapping[str, Weight], encodings: Mapping[str, Encoding]) -> dict[str, Weight]:
    """The weights as the plan holds them, with the scales of those that are rounded. Those have no values yet."""
    stored = dict(weights)
    for key, encoding in encodings.items():
        weight = weights[key]
        for name, part in encoding.parts(key, weight.shape).items():
            stored[name] = Weight(part.shape, part.dtype, None, weight.names if name == key else ())
    return stored


class ShardTable:
    def __init__(self) -> None:
        self._shards: list[Shard] = []
        self._numbers: dict[tuple[Hashable, Packing | None], int] = {}

    def number(self, tensor: PlacedTensor, rank: int, packing: Packing | None) -> int:
        key = (tensor.name, tensor.contents(rank)), packing
        if key not in self._numbers:
            self._numbers[key] = len(self._shards)
            self._shards.append(Shard(tensor, rank, packing))
        return self._numbers[key]

    def complete(self, weights: Mapping[str, Weight], entries: Iterable[Entry], default: Placement) -> list[Shard]:
        """With what no kernel reads but `state_dict` needs, and with the first value of each state."""
        tensors = {shard.tensor.name: shard.tensor for shard in self._shards}
        states = {tensor.name: tensor for entry in entries for role, tensor in entry.arguments if role == "state"}
        held = {contents for contents, _ in self._numbers}
        for key, weight in weights.items():
            if key not in tensors and _is_blank(weight):
                continue
            unread = PlacedTensor.of(key, weight.shape, weight.dtype, Layout.replicated(default))
            tensor = states.get(key) or tensors.get(key) or unread
            for rank in tensor.layout.placement.ranks:
                if (key, tensor.contents(rank)) not in held:
                    self.number(tensor, rank, None)
        return self._shards


def _is_blank(weight: Weight) -> bool:
    """Whether it is all zero bits and outside the state_dict, as a cache is. Storing it would tell nothing."""
    if weight.names or weight.value is None:
        return False
    # An optimizer's first state is one zero, broadcast: spelt out, it could be larger than this host's memory.
    distinct = weight.value[(*(slice(None if stride else 1) for stride in weight.value.strides), ...)]
    return not distinct.ravel().view("u1").any()
