"""The Scheduler that users give directives to, and the Schedule that results."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Protocol, runtime_checkable

from tilery.graph.graph import Graph
from tilery.graph.node import Node
from tilery.graph.sizes import Dimension, dimension_of
from tilery.schedule.files import plan_document, replay
from tilery.schedule.lowering.graph import default_plans
from tilery.schedule.lowering.translation import Translator
from tilery.schedule.nest.draft import Draft, own_compute
from tilery.schedule.nest.printer import nest_text
from tilery.schedule.nest.resolution import resolve
from tilery.schedule.nest.tree import Nest
from tilery.schedule.plan import DEFAULT_ROOT, Directive, Plan
from tilery.schedule.primitives import Primitives
from tilery.schedule.realignment import Pair, realigned
from tilery.support.documents import fields, listed, read_json
from tilery.support.errors import ScheduleError, brief, choices
from tilery.support.integer_checks import whole_number
from tilery.support.target import target_for

FORMAT_VERSION = 1


@runtime_checkable
class Schedulable(Protocol):
    """What a scheduler needs of its back end."""

    @property
    def graph(self) -> Graph: ...

    @property
    def translator(self) -> Translator | None: ...

    def check_plan(self, plan: Plan) -> None: ...

    def check_plans(self, plans: Mapping[str, Plan]) -> None: ...


class Scheduler(Primitives):
    """Collects directives. Each takes effect or raises ScheduleError, here or in `schedule()`."""

    def __init__(
        self, backend: Schedulable, nodes: Sequence[str] | None = None, default_node: str | None = None
    ) -> None:
        self._backend = backend
        self._nodes = list(backend.graph.nodes.values())
        self._plans: dict[Node, Plan] = {}
        if nodes is not None:
            self._nodes = [self._node_named(name) for name in listed(nodes, "nodes", error=ScheduleError)]
            self._plans = dict.fromkeys(self._nodes, Plan())
        self._default = (
            self._node_named(default_node)
            if default_node is not None
            else max(self._nodes, key=lambda node: node.serial, default=None)
        )
        if self._default is not None:
            self._plans[self._default] = Plan()

    @property
    def backend(self) -> Any:
        """The back end that made it."""
        return self._backend

    def schedule(self) -> Schedule:
        """The schedule so far. Later directives do not change it."""
        schedule = Schedule(self, {node.uid: plan for node, plan in self._plans.items()})
        schedule.check()
        return schedule

    def starting_from(self, plans: Mapping[str, Plan]) -> Scheduler:
        """Adopts existing plans, such as a schedule's `plans`, so that more directives can follow."""
        for uid, plan in plans.items():
            node = self._node_named(uid)
            self._draft(node, plan)
            self._plans[node] = plan
        return self

    def dims(self, root: str = DEFAULT_ROOT) -> dict[str, Dimension]:
        """The names and sizes of a node's dimensions, as they are now."""
        node, _ = self._locate(root)
        draft = self._draft(node, self._plans.get(node, Plan()))
        outermost = draft.root.declared[: len(draft.compute.axes)]
        return {strip.name: dimension_of(strip.axis.extent) for strip in outermost}

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """A transaction: the directives given in the `with` block are undone if it raises."""
        before = dict(self._plans)
        try:
            yield
        except BaseException:
            self._plans = before
            raise

    def _add_directive(self, name: str, root: str, **arguments: Any) -> None:
        node, path = self._locate(root)
        plan = self._plans.get(node, Plan()).then(Directive(name, arguments, path))
        self._draft(node, plan)
        self._plans[node] = plan

    def _draft(self, node: Node, plan: Plan) -> Draft:
        if node.inputs_types is None:
            raise ScheduleError(
                f"{node.name!r} has no dimensions yet: give the graph's inputs types, or call its forward_types"
            )
        self._backend.check_plan(plan)
        return Draft(node, own_compute(node), plan)

    def _node_named(self, name: str) -> Node:
        return node_named(self._nodes, name)

    def _roots(self, node: Node) -> list[tuple[str, ...]]:
        paths: list[tuple[str, ...]] = [()]
        for split in self._plans.get(node, Plan()).named("split"):
            paths += [(*split.path, name) for name in split["segments"]]
        return paths

    def _locate(self, root: str) -> tuple[Node, tuple[str, ...]]:
        """The node and segment path of a root: ".", "./segment", "node", "node/segment", or a path's unique suffix."""
        if self._default is None or not isinstance(root, str):
            raise ScheduleError(
                f"unknown root {brief(root)}; it names a node, of {len(self._nodes)} here, or a segment"
            )
        starts = [(DEFAULT_ROOT, self._default), (self._default.name, self._default)]
        others = [(name, node) for node in self._nodes for name in (node.name, node.uid)]
        for candidates in (starts, others):
            found = {
                (node, path): None
                for name, node in candidates
                if root.startswith(name)
                for path in self._roots(node)
                if root == "/".join([name, *path])
            }
            if len(found) == 1:
                return next(iter(found))
            if found:
                raise ScheduleError(
                    f"{root!r} names several nodes; use one of the uids {choices(node.uid for node, _ in found)}"
                )
        ends = [
            (node, path)
            for node in self._plans
            for path in self._roots(node)
            if "/".join(["", *path]).endswith(f"/{root}")
        ]
        if len(ends) == 1:
            return ends[0]
        legal = [
            "/".join([DEFAULT_ROOT if node is self._default else node.name, *path])
            for node in self._nodes
            for path in self._roots(node)
        ]
        raise ScheduleError(
            f"{'ambiguous' if ends else 'unknown'} root {brief(root)}; the roots are {brief(legal, 400)}"
        )


def node_named(nodes: Sequence[Node], name: str) -> Node:
    """The one node that has this name or uid."""
    found = [node for node in nodes if name in (node.name, node.uid)]
    if len(found) > 1:
        raise ScheduleError(
            f"{len(found)} nodes are named {name!r}; choose by uid from {choices(node.uid for node in found)}"
        )
    if not found:
        raise ScheduleError(f"unknown node {brief(name)}; the nodes are {brief([node.name for node in nodes], 400)}")
    return found[0]


class Schedule:
    """Plans for some of a graph's nodes; the others get default schedules. It prints as a loop nest."""

    def __init__(self, scheduler: Scheduler, plans: Mapping[str, Plan]) -> None:
        self._scheduler = scheduler
        self.plans = MappingProxyType(dict(plans))
        """By the uid of the node."""

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler that made it."""
        return self._scheduler

    @property
    def graph(self) -> Graph:
        """The graph that it schedules."""
        graph: Graph = self._scheduler.backend.graph
        return graph

    def check(self) -> None:
        """Raises for mistakes that only the whole schedule shows. With open sizes, some wait for a call."""
        if self.graph.is_static and self.plans:
            self._scheduler.backend.check_plans(self.plans)
        else:
            self._nests()

    def _nests(self) -> list[tuple[Node, Nest]]:
        nests = []
        for node, plan in self._planned():
            if node.inputs_types is not None:
                compute = own_compute(node)
                draft = Draft(node, compute, plan)
                nests.append((node, resolve(draft.root, draft.mesh, target_for().lanes(compute.value.dtype))))
        return nests

    def __str__(self) -> str:
        return "\n".join(nest_text(node, nest) for node, nest in self._nests()) or "default schedules"

    def _planned(self) -> list[tuple[Node, Plan]]:
        return [(node, self.plans[uid]) for uid, node in self.graph.nodes.items() if uid in self.plans]

    def source(self) -> str:
        """Python that gives the same schedule to a scheduler made from `backend`."""
        names = [node.name for node in self.graph.nodes.values()]
        labels = {
            node: repr(node.name)
            if node.given_name is not None and names.count(node.name) == 1
            else f"list(backend.graph.nodes)[{list(self.graph.nodes).index(node.uid)}]"
            for node, _ in self._planned()
        }
        lines = [f"nodes = [{', '.join(labels.values())}]", "s = backend.get_scheduler(nodes)"]
        for place, (_, plan) in enumerate(self._planned()):
            node = None if place == len(labels) - 1 else f"nodes[{place}]"
            lines += [f"s.{directive.source(node)}" for directive in plan.directives]
        return "\n".join(lines)

    def to_json(self) -> str:
        """The directives as versioned JSON, which `from_json` reads."""
        positions = {uid: position for position, uid in enumerate(self.graph.nodes)}
        plans = [
            {"node": positions[node.uid], "operator": node.operator.name, "directives": plan_document(plan)}
            for node, plan in self._planned()
        ]
        return json.dumps({"version": FORMAT_VERSION, "plans": plans}, indent=1)

    @staticmethod
    def from_json(text: str | bytes, backend: Schedulable) -> Schedule:
        """The schedule that `to_json` saved, for the same graph or one with the same operators in the same order.

        A model's nodes may differ between releases, so there the plans that no longer fit are left out, with a warning.
        """
        if not isinstance(backend, Schedulable):
            raise ScheduleError(f"from_json: expected a Backend, such as Backend(graph); got {brief(backend)}")
        document = read_json(text, "a schedule", ScheduleError)
        if isinstance(document, dict) and document.get("version") != FORMAT_VERSION:
            raise ScheduleError(
                f"the schedule has format version {brief(document.get('version'))}; this Tilery reads {FORMAT_VERSION}"
            )
        entries = listed(
            fields(document, "a schedule", ["version", "plans"], error=ScheduleError)["plans"],
            "plans",
            error=ScheduleError,
        )
        for entry in entries:
            fields(entry, "a plan", ["node", "operator", "directives"], error=ScheduleError)
        try:
            return _replayed(backend, [(entry, _node_of(entry, backend.graph)) for entry in entries])
        except ScheduleError as problem:
            if not (backend.graph.is_model and backend.graph.is_static):
                raise
            return _realigned(backend, entries, problem)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())


def _replayed(backend: Schedulable, plans: Sequence[tuple[Any, Node]]) -> Schedule:
    scheduler = Scheduler(backend, [node.uid for _, node in plans])
    for entry, node in plans:
        replay(entry["directives"], scheduler, node.uid)
    return scheduler.schedule()


def _realigned(backend: Schedulable, entries: Sequence[Any], problem: ScheduleError) -> Schedule:
    """The saved plans that still fit a model whose nodes have changed, with a warning."""
    graph = backend.graph
    kernels = [graph.nodes[uid] for uid in default_plans(graph, target_for(), backend.translator)]

    def schedule_of(pairs: Sequence[Pair]) -> Schedule:
        return _replayed(backend, [(entries[plan], kernels[kernel]) for plan, kernel in pairs])

    def fit(pairs: Sequence[Pair]) -> bool:
        try:
            schedule_of(pairs)
        except ScheduleError:
            return False
        return True

    kept = realigned([str(entry["operator"]) for entry in entries], [node.operator.name for node in kernels], fit)
    warnings.warn(
        f"the schedule is for another model, or for {graph.name} as another Tilery imported it ({problem}). "
        f"{len(kept)} of its {len(entries)} plans still fit, and the other kernels get default schedules",
        stacklevel=3,
    )
    return schedule_of(kept)


def _node_of(entry: Any, graph: Graph) -> Node:
    nodes = list(graph.nodes.values())
    node = nodes[whole_number(entry["node"], "a plan's node", 0, len(nodes) - 1, ScheduleError)]
    if node.operator.name != entry["operator"]:
        raise ScheduleError(
            f"plan {entry['node']} is for {brief(entry['operator'])}, but that node is {node.operator.name!r}"
        )
    return node
