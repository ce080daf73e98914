"""Records the ATen ops that run under it, as a graph without mutation."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, disable_functional_mode
from torch.fx import Graph, Node
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental import proxy_tensor
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from placedc.errors import CompileError
from placedc.frontend.capture.copies import Copies
from placedc.frontend.capture.dataflow import CONSTANT, DRAW, LABEL, evaluate
from placedc.frontend.capture.decompositions import RESULT_TYPES, decompositions, whole_composites
from placedc.frontend.capture.guards import guard_signs
from placedc.frontend.capture.origins import Origin, Origins
from placedc.frontend.capture.selections import (
    UNIQUES,
    bound_by_input,
    drop_claims_on_offsets,
    picked_by_positions,
    picks_by_mask,
    with_positive_dim,
)
from placedc.frontend.capture.symbols import Symbols, hint_of
from placedc.frontend.dynamic_shapes import Dimension

_ORIGIN, _DEPENDENCE = "placedc.origin", "placedc.dependence"  # in a node's meta


class Dependence(enum.IntEnum):
    """What a value is computed from."""

    NOTHING = 0
    ATTRIBUTES = 1  # tensors of the model that are not in its state_dict, so that no other weights replace them
    DATA = 2


class Recorder(proxy_tensor.PythonKeyTracer):
    """Below autograd, three modes see each op in turn: they remove mutation, record, and work out shapes."""

    def __init__(
        self, origins: Origins, fake_of: Callable[[torch.Tensor], Any], real_of: Callable[[Node], torch.Tensor]
    ) -> None:
        super().__init__()
        self._real_of = real_of
        self.root, self.graph, self.tensor_attrs = torch.nn.Module(), Graph(), dict[object, str]()
        self.origins, self.draws = origins, 0
        self.failures: list[Exception] = []  # that an eager call would not have. The model may have caught them
        self.lifted: list[tuple[torch.Tensor, Any]] = []  # each tensor that was made from an array, and its fake
        self.loops: list[tuple[str, Node]] = []  # that are being recorded: the name of each, and the node before it
        self._loop_numbers = itertools.count()
        self._first_op = self.graph.placeholder("start")
        self.symbols = Symbols(self.failures)
        self.copies = Copies(self.symbols)
        self._shapes = FakeTensorMode(shape_env=self.symbols, static_shapes=True)
        table = decompositions() | {
            op: functools.partial(self._record_whole, op) for op in (*whole_composites(), *RESULT_TYPES)
        }
        self._recording = proxy_tensor.ProxyTorchDispatchMode(self, "fake", decomposition_table=table)
        self._functional = _Functional(self, fake_of)

    @contextmanager
    def recording(self) -> Iterator[None]:
        only_in_python = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize))
        # So PyTorch takes the route that is right for all sizes, where it would have guarded a quicker one.
        any_size = symbolic_config.patch(backed_size_oblivious=True)
        with any_size, self._shapes, enable_python_dispatcher(), self._recording, only_in_python, self._functional:
            yield

    def placeholder(
        self, name: str, like: torch.Tensor, dependence: Dependence, varying: Mapping[int, Dimension] | None = None
    ) -> FunctionalTensor:
        """A tensor of which only the type and the strides are known. Autograd gets the meta device wrong."""
        with self._functional:
            with proxy_tensor.disable_proxy_modes_tracing(), disable_functional_mode():
                device = "cpu" if like.is_meta else like.device
                if varying:
                    shape = self.symbols.shape(like.shape, varying)
                    fake = torch.empty_permuted(shape, _order_in_memory(like), dtype=like.dtype, device=device)
                else:
                    shape, strides = ([hint_of(size) for size in sizes] for sizes in (like.shape, like.stride()))
                    fake = torch.empty_strided(shape, strides, dtype=like.dtype, device=device)
            proxy_tensor.track_tensor_tree(
                fake, self.proxy(self._placeholder(name, dependence)), constant=None, tracer=self
            )
            return FunctionalTensor.to_functional(fake)

    def node_of(self, value: Any) -> Node:
        """The node that has the present value of a traced tensor or number, seen through detaching."""
        with torch._C.DisableTorchFunction():
            self.copies.read([value])
            node = self.unwrap_proxy(value.from_functional() if isinstance(value, FunctionalTensor) else value).node
        while node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node = node.args[0]
        return node

    def known_value(self, x: torch.Tensor, most: Dependence = Dependence.ATTRIBUTES) -> torch.Tensor | None:
        """The real value of a traced tensor that depends on no more than this."""
        if (node := self.node_of(x)).meta[_DEPENDENCE] > most:
            return None
        with untraced():
            return evaluate(node, self._real_of)

    def open_loop(self) -> str:
        """Gives its name."""
        outer = f"{self.loops[-1][0]}/" if self.loops else ""
        self.loops.append((f"{outer}{next(self._loop_numbers)}", next(reversed(self.graph.nodes))))
        return self.loops[-1][0]

    def close_loop(self) -> None:
        self.loops.pop()

    def record_again(self, node: Node, args: Any, kwargs: Any) -> Node:
        """The same op on other operands. A random one draws the same values."""
        copy = self.create_node(node.op, node.target, args, kwargs)
        copy.meta |= {key: node.meta[key] for key in ("val", DRAW) if key in node.meta}
        return copy

    def require_local(self, x: torch.Tensor) -> None:
        """A body is traced once, so it may change in place only what it has made."""
        node = self.node_of(x)
        while isinstance(node.target, OpOverload) and node.target.is_view:
            node = node.args[0]
        if node <= self.loops[-1][1] or _is_carry(node):
            raise CompileError("a loop or a branch changes a tensor from outside it in place: return the new value")

    def finish(self, results: Any) -> Graph:
        """With a check of each fact about the data that tracing took on trust."""
        self.graph.erase_node(self._first_op)
        self.graph.output(results)
        if self.symbols.var_to_range.keys() - self.symbols.backed_var_to_val.keys():
            module = torch.fx.GraphModule(self.root, self.graph)
            insert_deferred_runtime_asserts(module, self.symbols, "forward", export=True)
            drop_claims_on_offsets(self.graph)
            # A check belongs where the value that it checks does.
            for node in (node for node in self.graph.nodes if _ORIGIN not in node.meta and node.op == "call_function"):
                operands = [x for x in node.all_input_nodes if _ORIGIN in x.meta]
                origin = origin_of(max(operands)) if operands else Origin(self.origins.current().call, False)
                node.meta.update(origin.call.meta, **{_ORIGIN: origin})
        self.symbols.settle(self.graph)
        return self.graph

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: Any = None, type_expr: Any = None
    ) -> Node:
        node = self.graph.create_node(kind, target, args, kwargs, name)
        origin = self.origins.current()
        node.meta.update(origin.call.meta, **{_ORIGIN: origin})
        node.meta[_DEPENDENCE] = max((x.meta[_DEPENDENCE] for x in node.all_input_nodes), default=Dependence.NOTHING)
        if _is_carry(node):
            node.meta[_DEPENDENCE] = Dependence.DATA
        if _draws(node):
            node.meta |= {DRAW: self.draws, _DEPENDENCE: Dependence.DATA}
            self.draws += 1
        return node

    def create_arg(self, a: object) -> Any:
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        if isinstance(a, FakeTensor | FunctionalTensor):
            raise CompileError("this tensor was left behind by another trace of the model")
        node = self._placeholder("constant", Dependence.NOTHING)
        with untraced():  # it may share its memory with an array that forward fills again
            node.meta[CONSTANT] = node.meta["val"] = a.clone()
        return node

    def _placeholder(self, name: str, dependence: Dependence) -> Node:
        with self.graph.inserting_before(self._first_op):
            node = self.graph.placeholder(f"given_{len(self.graph.nodes)}")
        node.meta |= {LABEL: name, _DEPENDENCE: dependence}
        return node

    def _record_whole(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        proxy = self.create_proxy("call_function", op, *pytree.tree_map(self.unwrap_proxy, (args, kwargs)))
        with proxy_tensor.disable_proxy_modes_tracing():
            results = RESULT_TYPES.get(op, op)(*args, **kwargs)
        return proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=self)


class _Functional(FunctionalTensorMode):
    def __init__(self, recorder: Recorder, fake_of: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(_allow_token_discovery=True)  # so that an op with a side effect is recorded
        self._recorder, self._fake_of = recorder, fake_of

    def _can_decompose(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        return op not in whole_composites()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd's engine comes here with the mode for the user's code still on.
        with torch._C.DisableTorchFunction():
            return self._dispatch(op, types, args, kwargs or {})

    def _dispatch(self, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("device") == torch.device("meta"):
            kwargs["device"] = torch.device("cpu")
        # TorchScript and C++ extensions call ops on the model's tensors without passing through Python.
        if op is not torch.ops.aten.lift_fresh.default and any(map(is_real, pytree.arg_tree_leaves(*args, **kwargs))):
            with self:
                args, kwargs = pytree.tree_map_only(is_real, self._fake_of, (args, kwargs))
        self._recorder.copies.read(pytree.arg_tree_leaves(*args, **kwargs))
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self._recorder.copies.write(_written(op, args, kwargs))
        if op in (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int):
            guard_signs(args[2:])
        if op in UNIQUES:
            args = with_positive_dim(op, args)
        if picks_by_mask(op, args):
            with self:
                return picked_by_positions(op, *args)
        if _reads_data(op) and (results := self._evaluated(op, args, kwargs)) is not None:
            with self:
                return pytree.tree_map_only(torch.Tensor, torch.ops.aten.lift_fresh.default, results)
        if self._recorder.loops and op._schema.is_mutable and not self._recorder.origins.is_backward:
            for x in _written(op, args, kwargs):
                self._recorder.require_local(x)
        results = super().__torch_dispatch__(op, types, args, kwargs)
        if op in UNIQUES:
            bound_by_input(results[0], args[0])
        if op is torch.ops.aten.lift_fresh.default and is_real(args[0]) and not args[0].untyped_storage().resizable():
            self._recorder.lifted.append((args[0], results))
        return results

    def _evaluated(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The real results of an op that needs its operands' values, or None unless those are constants."""
        most = Dependence.NOTHING if op is torch.ops.aten._local_scalar_dense.default else Dependence.ATTRIBUTES
        leaves, structure = pytree.tree_flatten((args, kwargs))
        for position, x in enumerate(leaves):
            if isinstance(x, torch.Tensor | torch.SymInt):
                leaves[position] = self._recorder.known_value(x, most)
                if leaves[position] is None:
                    return None
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        with untraced():
            return op(*args, **kwargs)


def origin_of(node: Node) -> Origin:
    return node.meta[_ORIGIN]


def current_recorder() -> Recorder:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY).tracer


def known_value(x: torch.Tensor) -> torch.Tensor | None:
    """The real value of a tensor of the present trace, if it follows from constants alone."""
    return current_recorder().known_value(x)


def is_real(x: object) -> bool:
    if not isinstance(x, torch.Tensor) or isinstance(x, FunctionalTensor | FakeTensor):
        return False
    return not torch._is_functional_tensor(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


@contextmanager
def untraced() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def _order_in_memory(x: torch.Tensor) -> list[int]:
    """The strides of a repeated dimension, and of one of size 1, say nothing."""
    telling = [dim for dim in range(x.ndim) if x.shape[dim] > 1 and x.stride(dim)]
    in_order = iter(sorted(telling, key=lambda dim: -x.stride(dim)))
    return [next(in_order) if dim in telling else dim for dim in range(x.ndim)]


def _reads_data(op: OpOverload) -> bool:
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return op is not torch.ops.aten.index.Tensor and any(tag in op.tags for tag in tags)


def _written(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    values = [given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _is_carry(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.name() == "placedc::carry"


def _draws(node: Node) -> bool:
    if node.target is torch.ops.aten.scaled_dot_product_attention.default:
        return len(node.args) > 4 and node.args[4] > 0
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
