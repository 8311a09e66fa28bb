"""A schedule's kernels as text: their Triton source, and their assembly for a target."""

import inspect
from collections.abc import Iterator

from tilewright.backends.gpu.device import IS_INTERPRETED
from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.schedule import Schedule
from tilewright.errors import DeviceError


def source(schedule: Schedule) -> str:
    """For each launch: its settings, the template, and the functions generated for it."""
    sections = []
    for title, launch in _titled(schedule):
        values = {name: value for name, value in launch.named.items() if not hasattr(value, "fn")}
        functions = [launch.kernel, *(launch.named[n] for n in launch.named if n not in values)]
        sections.append(f"# {title}, on a grid of {launch.grid}\n# {values}")
        sections += [inspect.getsource(function.fn) for function in functions]
    return "\n".join(sections)


def assembly(schedule: Schedule) -> str:
    if IS_INTERPRETED:
        raise DeviceError("Triton cannot compile in a process that has TRITON_INTERPRET set")
    target = schedule.target
    return "\n".join(
        f"// {title}\n{launch.compile(target).asm[target.assembly]}"
        for title, launch in _titled(schedule)
    )


def _titled(schedule: Schedule) -> Iterator[tuple[str, Launch]]:
    """Kernels that are alike are shown once, under the first one's name."""
    for index, kernel in enumerate(schedule.plan.kernels):
        for launch in schedule.rehearsals[kernel][1] if kernel in schedule.rehearsals else ():
            yield f"t{index}: {launch.kernel.fn.__name__}", launch
