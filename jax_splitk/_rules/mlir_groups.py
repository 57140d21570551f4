"""Lowers neighbouring products together, although JAX hands them over one at a time.

A product cannot wait for the rest of its group, which a transformation may have dropped or moved. So the group is
lowered as it stands, and again when the very next operation joins it. JAX keeps the value that each rule returned, so
that is the result of an operation that does nothing, whose operand can be swapped.

This way a group is no primitive of its own, and derivatives, `vmap` and checkpoints meet only single products.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jax_splitk._product.labels import GATE, Product


@dataclasses.dataclass(frozen=True)
class Member:
    """The arguments of a product's lowering rule, and the number of the earlier member that is its gate, if one is."""

    ctx: mlir.LoweringRuleContext
    values: Sequence[ir.Value]
    product: Product
    gate: int | None = None


@dataclasses.dataclass(frozen=True)
class _Group:
    """The latest group of a module. Its operations are those from `start` in its block, and end with the handles."""

    start: int
    members: tuple[Member, ...] = ()
    handles: tuple[ir.Operation, ...] = ()

    def admits(self, member: Member, last: ir.Operation | None) -> bool:
        """Only while nothing has come after it, so that nothing has seen the operations that are to be erased."""
        values = [x for role, x in member.product.by_role(member.values).items() if role != GATE]
        return (
            member.product.group == self.members[0].product.group
            and last is not None
            and last == self.handles[-1]
            and not any(handle.result == value for handle in self.handles for value in values)
        )


def lower_in_group(member: Member, lower: Callable[[Sequence[Member]], Sequence[ir.Value]]) -> ir.Value:
    """The member's result. `lower` gives one for each of the members so far."""
    block, state = ir.InsertionPoint.current.block, member.ctx.module_context.cached_primitive_lowerings
    group = state.get(_Group)
    # JAX has just written out any literals among the member's operands.
    backwards = (block.operations[index].operation for index in reversed(range(len(block.operations))))
    literals: list[ir.Operation] = []
    while (last := next(backwards, None)) is not None and last.name == "stablehlo.constant":
        literals.append(last)
    if group is not None and group.admits(member, last):
        for literal in literals:
            literal.move_before(block.operations[group.start])
        group = dataclasses.replace(group, start=group.start + len(literals))
    else:
        group = _Group(len(block.operations))
    if (gate := member.product.by_role(member.values).get(GATE)) is not None:
        number = next((index for index, handle in enumerate(group.handles) if handle.result == gate), None)
        member = dataclasses.replace(member, gate=number)

    for earlier, handle in zip(group.members, group.handles, strict=True):
        handle.operands[0] = earlier.values[0]  # Any value that stays will do for now.
    for index in reversed(range(group.start, len(block.operations) - len(group.handles))):
        block.operations[index].erase()

    *results, own = lower((*group.members, member))
    newest = stablehlo.ConvertOp(own.type, own).operation
    for handle, result in zip(group.handles, results, strict=True):
        handle.operands[0] = result
        handle.move_before(newest)
    state[_Group] = _Group(group.start, (*group.members, member), (*group.handles, newest))
    return newest.result
