"""Default schedules: ordinary plans, chosen by access pattern and sized from the target."""

from collections.abc import Collection

from tilery.graph.kernel import Kernel
from tilery.ir.expressions import Buffer
from tilery.schedule.defaults import contraction, elementwise, reduction
from tilery.schedule.defaults.sketch import Sketch
from tilery.schedule.plan import Plan
from tilery.target import Target


def default_plan(kernel: Kernel, target: Target, constants: Collection[Buffer]) -> Plan:
    sketch = Sketch(kernel, target, constants)
    if not sketch.reductions:
        if sketch.parallel:
            elementwise.schedule(sketch)
    elif (axis := reduction.dot_axis(sketch)) is not None:
        reduction.schedule_dots(sketch, axis)
    elif (shape := contraction.recognise(sketch)) is not None:
        contraction.schedule(sketch, shape)
    else:
        reduction.schedule_columns(sketch)
    return sketch.finish()
