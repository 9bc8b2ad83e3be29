"""How a kernel's loops run: directives, their validation, their lowering to IR, and default schedules."""

from tilery.schedule.descript import descript_scheduler

__all__ = ["descript_scheduler"]
