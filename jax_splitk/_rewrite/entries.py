"""What `report` returns, and what `where` is asked about."""

import collections
import dataclasses
import os
from collections.abc import Sequence

from jax_splitk._rules.planning import Plan


@dataclasses.dataclass(frozen=True)
class ReportEntry:
    """One product.

    Attributes:
        source: The file, line and function that it comes from.
        product: Its operands and result, such as `f32[100000,64] x f32[100000,8] -> f32[64,8]`.
        plan: How it runs on the report's device.
    """

    source: str
    product: str
    plan: Plan

    @property
    def reason(self) -> str:
        """Why it runs here or in XLA."""
        return self.plan.reason

    def __str__(self) -> str:
        why = "" if self.plan.kernel == "xla" else f"\n  because {self.reason}"
        return f"{self.source}\n  {self.product}\n  {self.plan}{why}"


class Report(tuple[ReportEntry, ...]):
    """A function's products in program order: a tuple of `ReportEntry` that prints as a table of the distinct ones."""

    __slots__ = ()

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in self:
            groups[entry.product, entry.plan, entry.reason].append(entry)
        rows = [("count", "product", "runs on", "source", "because"), *map(_row, groups.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self else []
        ours = sum(entry.plan.kernel != "xla" for entry in self)
        return "\n".join([*table, f"{ours} of {len(self)} dots run on jax_splitk's kernels"])


def _row(equal: Sequence[ReportEntry]) -> tuple[str, ...]:
    first, plan = equal[0], equal[0].plan
    kernel = plan.kernel if plan.tile is None else f"{plan.kernel}, {plan.slices} slice{'s' * (plan.slices != 1)}"
    others = len({entry.source for entry in equal}) - 1
    source = os.path.basename(first.source) + (f" and {others} more" if others else "")
    return str(len(equal)), first.product, kernel, source, first.reason
