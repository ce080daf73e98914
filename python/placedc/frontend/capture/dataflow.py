"""Questions about the values in a recorded graph."""

import hashlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from placedc.arrays import torch_to_numpy

# Keys of a node's meta.
DRAW = "placedc.draw"  # of a random op: its position in the stream. Ops with the same one draw the same values
LABEL = "placedc.label"  # of a placeholder: what it stands for
CONSTANT = "placedc.constant"  # of a placeholder: the tensor that forward made from Python's numbers


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all that they are computed from, in the order of the graph."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def follows_from(node: Node, placeholders: Container[Node]) -> bool:
    """Whether these placeholders and constants settle its value."""
    sources = (x for x in ancestors([node]) if x.op == "placeholder" or DRAW in x.meta)
    return all(CONSTANT in x.meta or x in placeholders for x in sources)


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Runs the ops behind a node again, given the value of each placeholder."""
    values: dict[Node, Any] = {}
    for x in ancestors([node]):
        if CONSTANT in x.meta:
            values[x] = torch.ops.aten.lift_fresh.default(x.meta[CONSTANT])
        elif x.op == "placeholder":
            values[x] = value_of(x)
        elif x.target is torch.ops.aten.lift_fresh_copy.default:
            values[x] = values[x.args[0]]
        else:
            args, kwargs = torch.fx.map_arg((x.args, x.kwargs), values.__getitem__)
            values[x] = x.target(*args, **kwargs)
    return values[node]


def fingerprints(graph: Graph) -> dict[Node, str]:
    """Equal, also across graphs, for nodes that apply the same ops to the same placeholders."""
    found: dict[Node, str] = {}
    for node in graph.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            found[node] = found[node.args[0]]
            continue
        operands = torch.fx.map_arg((node.args, node.kwargs), found.__getitem__)
        digest = hashlib.sha256(f"{node.meta.get(LABEL, node.target)}{operands}{node.meta.get(DRAW)}".encode())
        if (constant := node.meta.get(CONSTANT)) is not None:
            digest.update(f"{constant.shape}{constant.dtype}".encode() + torch_to_numpy(constant).tobytes())
        found[node] = digest.hexdigest()
    return found


def remove_unused(graph: Graph, kept: Container[Node]) -> None:
    for node in reversed(graph.nodes):
        if not (node.users or node.op == "output" or node in kept or has_effect(node)):
            graph.erase_node(node)


def has_effect(node: Node) -> bool:
    """An op without results, such as an assertion, is there for its effect. The profiler's are not needed."""
    if isinstance(node.target, torch._ops.OpOverload):
        ends_loop = node.target.name() == "placedc::end_loop"  # there may be assertions in it
        return ends_loop or (not node.target._schema.returns and node.target.namespace != "profiler")
    return isinstance(node.target, torch._ops.HigherOrderOperator)
