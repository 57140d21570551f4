"""What `report` returns, and what `where` is asked about."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_splitk._product.labels import avals_of
from jax_splitk._rules.planning import Plan

FACTORISATION = "factorisation"


@dataclasses.dataclass(frozen=True)
class ReportEntry:
    """One product, a step of `linalg`, or with `batch_invariant` another operation whose bits could vary.

    Attributes:
        source: The file, line and function that it comes from.
        product: Its operands and result, such as `f32[100000,64] x f32[100000,8] -> f32[64,8]`.
        plan: How it runs on the report's device. The kernel is `"xla"` also where `rewrite` would raise, or a size is
            symbolic.
        operation: `"dot"` for a product, `"factorisation"` for a step of `linalg`, and otherwise JAX's name for it,
            such as `"reduce_sum"` or `"cumsum"`.
    """

    source: str
    product: str
    plan: Plan
    operation: str = "dot"

    @property
    def reason(self) -> str:
        """Why it runs here or in XLA, or the error that `rewrite` would raise."""
        return self.plan.reason

    def __str__(self) -> str:
        why = "" if self.plan.kernel == "xla" else f"\n  because {self.reason}"
        return f"{self.source}\n  {_named(self)}\n  {self.plan}{why}"


class Report(tuple[ReportEntry, ...]):
    """A function's products in program order: a tuple of `ReportEntry` that prints as a table of the distinct ones."""

    __slots__ = ()

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in self:
            groups[_named(entry), entry.plan, entry.reason].append(entry)
        rows = [("count", "product", "runs on", "source", "because"), *map(_row, groups.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self else []
        dots = [entry.plan.kernel != "xla" for entry in self if entry.operation == "dot"]
        others = [entry.plan.kernel != "xla" for entry in self if entry.operation not in ("dot", FACTORISATION)]
        if others:
            table.append(f"{sum(others)} of {len(others)} other operations are batch-invariant")
        return "\n".join([*table, f"{sum(dots)} of {len(dots)} dots run on jax_splitk's kernels"])


def signature(eqn: JaxprEqn) -> str:
    def types(atoms: Sequence[Any]) -> list[str]:
        return [aval.str_short(short_dtypes=True) for aval in avals_of(*atoms)]

    return " -> ".join([" x ".join(types(eqn.invars[:2])), *types(eqn.outvars[:1])])


def _named(entry: ReportEntry) -> str:
    return entry.product if entry.operation == "dot" else f"{entry.operation} {entry.product}"


def _row(equal: Sequence[ReportEntry]) -> tuple[str, ...]:
    first, plan = equal[0], equal[0].plan
    kernel = plan.kernel if plan.tile is None else f"{plan.kernel}, {plan.slices} slice{'s' * (plan.slices != 1)}"
    others = len({entry.source for entry in equal}) - 1
    source = os.path.basename(first.source) + (f" and {others} more" if others else "")
    return str(len(equal)), _named(first), kernel, source, first.reason
