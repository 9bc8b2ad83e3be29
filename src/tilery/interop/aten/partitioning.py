"""Divides an ATen graph into compiled parts, with torch's own operators between them.

Each node goes into the earliest *stage* that its operands allow. A stage runs its torch operators and then one compiled
part. Views belong to no stage: a part reads through them, and torch makes again those that it needs itself, so that a
result has the strides and shares the memory that it would in eager mode.
"""

import operator
from enum import Enum, auto

import torch
from torch.fx import Graph, Node

from tilery.interop.aten.metadata import SYMBOLIC, devices_in, fake_of, hint, is_dense, sizes_in, symbols_in
from tilery.interop.aten.table import aten
from tilery.interop.aten.translation import Trials, known_at_compile_time

_BOOKKEEPING = {
    aten._assert_async, aten._assert_scalar, aten._local_scalar_dense, aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
}  # fmt: skip
"""They run in torch, but compute no tensor."""


class Kind(Enum):
    COMPILED = auto()
    VIEW = auto()
    NUMBER = auto()  # arithmetic on sizes, which Python does where torch needs the result
    TORCH = auto()  # the graph's inputs too


def is_alias(node: Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_alias(node.args[0])
    return node.target is aten._unsafe_view.default or bool(getattr(node.target, "is_view", False))


class Partition:
    def __init__(self, graph: Graph) -> None:
        for node in reversed(graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default)):
            graph.erase_node(node)  # tracing has checked it
        graph.eliminate_dead_code()
        self.nodes = [node for node in graph.nodes if node.op != "output"]
        on_gpus = (each for node in self.nodes for each in devices_in(fake_of(node)) if each.type == "cuda")
        self.device = next(on_gpus, torch.device("cpu"))
        """Where the parts run: on the graph's first GPU, if it uses any."""
        self.kinds: dict[Node, Kind] = {}
        self.symbol_sources: dict[str, tuple[Node, int | None]] = {}
        """For each symbol: a number that it is, or a tensor and the axis that it is the size of."""
        self.hints = {
            symbol.name: hint(size.node.shape_env.create_symintnode(symbol, hint=None))
            for node in self.nodes for size in sizes_in(fake_of(node)) for symbol in size.node.expr.free_symbols
        }  # fmt: skip
        self._obstacles: dict[Node, str] = {}
        trials = Trials(self.hints)
        for node in self.nodes:
            self.kinds[node] = self._kind_of(node, trials)
            if self.kinds[node] is Kind.TORCH:
                self._note_symbols(node)
        self.seen_by_torch = self._seen_by_torch(graph.output_node())
        """The nodes whose values have to exist as Python objects."""
        self._compile_lone_views()
        self.stages = self._stages()

    def _kind_of(self, node: Node, trials: Trials) -> Kind:
        packet = getattr(node.target, "overloadpacket", None)
        if node.op != "call_function" or packet in _BOOKKEEPING or _is_launch(node):
            return Kind.TORCH
        if node.target is operator.getitem:
            return self.kinds[node.args[0]]
        if isinstance(fake_of(node), (*SYMBOLIC, int, float)) and not node.is_impure():
            return Kind.NUMBER
        sizes = [fake_of(each) for each in (node, *node.all_input_nodes)]
        obstacle = trials.obstacle(node) or self._device_obstacle(node)
        if obstacle is None and not self.symbol_sources.keys() >= set(symbols_in(sizes)):
            obstacle = "one of its sizes is not known before it runs"
        if obstacle is None:
            return Kind.VIEW if is_alias(node) else Kind.COMPILED
        self._obstacles[node] = obstacle
        return Kind.TORCH

    def _device_obstacle(self, node: Node) -> str | None:
        """torch lets a GPU's operator take a single number from the host, and so does a part."""
        operands = [fake for fake in map(fake_of, node.all_input_nodes) if getattr(fake, "ndim", 1) or not fake.is_cpu]
        results = [fake_of(user) for user in node.users] if isinstance(fake_of(node), tuple | list) else fake_of(node)
        others = devices_in([results, operands]) - {self.device}
        return f"a tensor is on {others.pop()}, and the compiled parts run on {self.device}" if others else None

    def _note_symbols(self, node: Node) -> None:
        fake = fake_of(node)
        for axis, size in enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.symbol_sources.setdefault(size.node.expr.name, (node, axis))

    def _seen_by_torch(self, output: Node) -> set[Node]:
        seen = set(output.all_input_nodes)
        for node in reversed(self.nodes):
            if node in seen and self.kinds[node] is Kind.COMPILED and not is_dense(fake_of(node)):
                self._leave_to_torch(node, "its result has gaps in memory")
            kind = self.kinds[node]
            is_passed = kind is Kind.NUMBER and known_at_compile_time(fake_of(node)) is None
            if kind is Kind.TORCH or is_passed or (node in seen and kind is not Kind.COMPILED):
                seen.update((node, *node.all_input_nodes))
        return seen

    def _leave_to_torch(self, node: Node, reason: str) -> None:
        """With all its results, if it has several."""
        whole = node.args[0] if node.target is operator.getitem else node
        elements = [user for user in whole.users if user.target is operator.getitem]
        self.kinds |= dict.fromkeys([whole, *elements], Kind.TORCH)
        self._obstacles[whole] = reason

    def _compile_lone_views(self) -> None:
        """If torch sees a compiled result through one view only, the part may as well write that view."""
        for node in reversed(self.nodes):
            if self.kinds[node] is not Kind.VIEW or node not in self.seen_by_torch or not self._is_final_view(node):
                continue
            chain = [node]
            while self.kinds[chain[-1]] is Kind.VIEW and self._torch_readers(chain[-1].args[0]) == [chain[-1]]:
                chain.append(chain[-1].args[0])
            if self.kinds[chain[-1]] is Kind.COMPILED:
                self.kinds[node] = Kind.COMPILED
                self.seen_by_torch.difference_update(chain[1:])

    def _is_final_view(self, node: Node) -> bool:
        """Whether it is dense, and nothing can look through it at the rest of its base."""
        is_tensor = isinstance(fake := fake_of(node), torch.Tensor)
        return is_tensor and is_dense(fake) and not self._is_looked_through(node)

    def _is_looked_through(self, node: Node) -> bool:
        views = filter(is_alias, self._torch_readers(node))
        return any(view in self._obstacles or self._is_looked_through(view) for view in views)

    def runs_in_torch(self, node: Node) -> bool:
        return node in self.seen_by_torch and self.kinds[node] is not Kind.COMPILED

    def _torch_readers(self, node: Node) -> list[Node]:
        return [user for user in node.users if user.op == "output" or self.runs_in_torch(user)]

    def _stages(self) -> dict[Node, int]:
        for_parts: dict[Node, int] = {}
        for_torch: dict[Node, int] = {}
        latest = 0  # torch's operators keep their order, since they may draw random numbers or have effects
        for node in self.nodes:
            kind, sources = self.kinds[node], node.all_input_nodes
            symbols = [
                self.symbol_sources[name][0] for name in symbols_in(fake_of(node)) if name in self.symbol_sources
            ]
            for_torch[node] = max((for_torch[each] for each in sources), default=0)
            if kind is Kind.TORCH and node.op == "call_function":
                for_torch[node] = latest = max(latest, for_torch[node])
            if kind is Kind.TORCH or (kind is Kind.NUMBER and known_at_compile_time(fake_of(node)) is None):
                for_parts[node] = for_torch[node]
            else:
                needed = symbols if kind is Kind.NUMBER else [*symbols, *sources]
                for_parts[node] = max((for_parts[each] for each in needed), default=0)
            if kind is Kind.COMPILED:
                for_torch[node] = for_parts[node] + 1
        return for_parts

    @property
    def fallbacks(self) -> dict[str, str]:
        """The operators that torch computes, each with a reason. A view that is only returned is no computation."""
        is_read: dict[Node, bool] = {}
        for node in reversed(self.nodes):
            is_read[node] = not is_alias(node) or any(is_read.get(user, False) for user in node.users)
        return {_name_of(node): reason for node, reason in self._obstacles.items() if is_read[node]}


def _operator_of(node: Node) -> object:
    """Functionalisation wraps an operator that writes to its arguments."""
    is_wrapped = getattr(node.target, "__name__", "").startswith(("auto_functionalized", "with_effects"))
    return next(each for each in node.args if not isinstance(each, Node)) if is_wrapped else node.target


def _name_of(node: Node) -> str:
    target = _operator_of(node)
    return str(target if isinstance(target, torch._ops.OperatorBase) else getattr(target, "__name__", target))


def _is_launch(node: Node) -> bool:
    """Whether it is a user's tile kernel, which is native code already."""
    return _name_of(node) == "tilery.launch.default"
