"""A user's `DescriptSpace` as a space for the searches: each variable is a decision, and each sample a point."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilery.schedule.defaults.summation import summed_accurately
from tilery.schedule.descript import DescriptSpace
from tilery.schedule.files import plan_text
from tilery.schedule.lowering.partition import Part
from tilery.schedule.nest.draft import Draft
from tilery.schedule.nest.resolution import resolve
from tilery.schedule.plan import Plan
from tilery.schedule.primitives import PlanBuilder
from tilery.support.errors import ArgumentError, choices
from tilery.tuning.space import Decision, Point


class DeclaredSpace:
    """The samples of a spec, as plans for the kernel that the graph's default fusion makes of its node."""

    default = None

    def __init__(self, space: DescriptSpace, parts: Sequence[Part]) -> None:
        found = [part for part in parts if part.kernel.node.uid == space.node.uid]
        if not found:
            others = f"; give it one of {choices(part.kernel.node.name for part in parts)} as its node" * bool(parts)
            raise ArgumentError(
                f"tune: the space is for {space.node.name!r}, which is fused into another node or cannot be tuned"
                + others
            )
        self.part, self._space = found[0], space
        self._decisions = [Decision(name, each[0], each) for name, each in space.domains.items() if len(each) > 1]
        self._check(self._plan(space.nearest({})))

    def at(self, choices: Mapping[str, Any]) -> Point:
        """Choices that were made in another space are left out."""
        wanted = {name: choices[name] for name in self._space.sample_names if type(choices.get(name)) is int}
        return self._point(self._space.nearest({name: abs(value) for name, value in wanted.items()}))

    def picked(self, pick: Callable[[Decision], Any]) -> Point:
        return self.at({decision.name: pick(decision) for decision in self._decisions})

    def __iter__(self) -> Iterator[Point]:
        return map(self._point, self._space.exhaustive())

    def _point(self, sample: dict[str, int]) -> Point:
        return Point(plan_text(self._plan(sample)), self._decisions, sample)

    def _plan(self, sample: dict[str, int]) -> Plan:
        """The spec's directives, with the fusion and the accuracy that every tuned plan of the kernel has."""
        kernel, builder = self.part.kernel, PlanBuilder()
        for position in kernel.inlined_inputs:
            builder.inline_producer(position)
        builder.plan = self._space.plan(sample, builder.plan)
        if builder.plan.fusion.stage or (builder.plan.fusion.consumer and not kernel.consumers):
            raise ArgumentError(
                f"tune: {kernel.node.name!r} is tuned with the fusion that it has by default, so the spec cannot ask "
                "for other fusion; to compute a fused producer into a buffer, pack that input"
            )
        if kernel.consumers and not builder.plan.fusion.consumer:
            _fuse_consumers_outermost(builder)
        return summed_accurately(builder.plan, kernel)

    def _check(self, plan: Plan) -> None:
        """A mistake in the order of the loops would otherwise cost every trial."""
        draft = Draft(self.part.kernel.node, self.part.kernel.compute, plan)
        resolve(draft.root, draft.mesh, lanes=1)


def _fuse_consumers_outermost(builder: PlanBuilder) -> None:
    """At the first loop on each path through the segments."""
    orders = {directive.path: directive["order"] for directive in builder.plan.named("interchange")}
    paths: list[tuple[str, ...]] = [()]
    for path in paths:
        if orders[path] and (*path, orders[path][0]) in orders:
            paths += [(*path, segment) for segment in orders[path]]
        elif orders[path]:
            builder.fuse_consumer_at(orders[path][0], "/".join([".", *path]))
