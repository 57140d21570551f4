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

from jax_splitk._product.labels import Product


@dataclasses.dataclass(frozen=True)
class Member:
    """The arguments of a product's lowering rule."""

    ctx: mlir.LoweringRuleContext
    values: Sequence[ir.Value]
    product: Product


@dataclasses.dataclass(frozen=True)
class _Group:
    """The latest group of a module. Its operations are those from `start` in its block, and end with the handles."""

    start: int
    members: tuple[Member, ...] = ()
    handles: tuple[ir.Operation, ...] = ()

    def admits(self, member: Member, block: ir.Block) -> bool:
        """Only while nothing has come after it, so that nothing has seen the operations that are to be erased."""
        return (
            member.product.group == self.members[0].product.group
            and len(block.operations) > 0
            and block.operations[-1].operation == self.handles[-1]
            and not any(handle.result == value for handle in self.handles for value in member.values)
        )


def lower_in_group(member: Member, lower: Callable[[Sequence[Member]], Sequence[ir.Value]]) -> ir.Value:
    """The member's result. `lower` gives one for each of the members so far."""
    block, state = ir.InsertionPoint.current.block, member.ctx.module_context.cached_primitive_lowerings
    group = state.get(_Group)
    if group is None or not group.admits(member, block):
        group = _Group(len(block.operations))

    for earlier, handle in zip(group.members, group.handles, strict=True):
        handle.operands[0] = earlier.values[0]  # Any value that stays will do for now.
    for index in reversed(range(group.start, len(block.operations) - len(group.handles))):
        block.operations[index].erase()

    *results, last = lower((*group.members, member))
    newest = stablehlo.ConvertOp(last.type, last).operation
    for handle, result in zip(group.handles, results, strict=True):
        handle.operands[0] = result
        handle.move_before(newest)
    state[_Group] = _Group(group.start, (*group.members, member), (*group.handles, newest))
    return newest.result
