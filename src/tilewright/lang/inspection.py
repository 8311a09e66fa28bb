"""What `inspect` returns: a plan as text, and on request its code for a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.backends.gpu import require_extra
from tilewright.backends.gpu.targets import TARGETS, Target
from tilewright.compiler.plan import Plan
from tilewright.compiler.report import Report
from tilewright.errors import InputError

if TYPE_CHECKING:
    from tilewright.backends.gpu.schedule import Schedule


@dataclass(frozen=True, repr=False)
class Inspection(Report):
    """Needs no GPU. `target` is one of `TARGETS`: by default the function's own, or else sm_90."""

    _plan: Plan
    _sizes: dict[str, int]
    _target: Target | None

    def triton(self, target: str | None = None) -> str:
        """The source of each kernel, with its launch settings."""
        schedule = self._schedule(target)
        from tilewright.backends.gpu import listing

        return listing.source(schedule)

    def assembly(self, target: str | None = None) -> str:
        """Each kernel's PTX or AMDGCN."""
        schedule = self._schedule(target)
        from tilewright.backends.gpu import listing

        return listing.assembly(schedule)

    def _schedule(self, name: str | None) -> Schedule:
        if name is not None and name not in TARGETS:
            raise InputError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
        require_extra()
        from tilewright.backends.gpu.schedule import Schedule

        target = TARGETS[name] if name else self._target or TARGETS["sm_90"]
        return Schedule(self._plan, target, self._sizes, {})
