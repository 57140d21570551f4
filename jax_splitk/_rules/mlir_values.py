"""Reads the module that JAX is still writing as the values of a history.

A lowering rule sees only what came before it. Later users are missing, and so is the call of the function that it is
in, because JAX lowers a function before it calls it.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jax_splitk._product.dtypes import BF16, C64, C128, EIGHT_BIT, F16, F32, F64
from jax_splitk._product.history import Operation, Origin, Step, conversion, outer_product

# These need their operands in memory.
_OPAQUE = {"case", "convolution", "custom_call", "if", "optimization_barrier", "while"}
_NAMES: dict[Operation, str] = {
    "stored": "all_gather all_reduce all_to_all collective_permute dynamic_update_slice fft manual_computation "
    "reduce_scatter scatter sort top_k",
    "view": "dynamic_reshape",
    "reshape": "reshape",
    "gather": "dynamic_slice gather",
    "move": "concatenate dynamic_broadcast_in_dim dynamic_iota dynamic_pad iota pad real_dynamic_slice reverse",
}
_OPERATIONS = {name: operation for operation, names in _NAMES.items() for name in names.split()}
_ANNOTATIONS = {"Sharding", "LayoutConstraint", "annotate_device_placement"}
# The functions that JAX makes for the program and for control flow. Their arguments are in memory.
_ENTRIES = ("main", "closed_call", "eval_jaxpr", "cond", "scan", "while")
_MOST_CANDIDATES = 8


@dataclasses.dataclass(frozen=True)
class MlirValue:
    """A value, inside the calls in `scope`. `guessed` says that it is only what an argument might be."""

    value: ir.Value
    module: mlir.ModuleContext = dataclasses.field(compare=False)
    explicit: bool = dataclasses.field(compare=False)
    scope: tuple[ir.Operation, ...] = ()
    guessed: bool = False

    @property
    def shape(self) -> tuple[int | None, ...]:
        return _shape(self.value)

    def origin(self) -> Origin:
        if not isinstance(self.value, ir.OpResult):
            return self._origin_of_argument(ir.BlockArgument(self.value))
        op = self.value.owner.operation
        if op.name == "func.call":
            returned = self._body(op).operations[-1].operands[self.value.result_number]
            return Origin("same", (self._at(returned, (*self.scope, op)),))
        name, detail = _describe(op, self.explicit)
        return Origin(name, () if name == "stored" else tuple(self._at(x, self.scope) for x in op.operands), detail)

    def step(self) -> Step | None:
        op = _maker(self.value)
        if op is None:
            return None
        inputs = tuple(self._at(x, self.scope) for x in op.operands)
        match _kind(op):
            case "multiply":
                return Step("multiply", inputs)
            case "divide":
                return Step("divide", inputs)
            case "subtract":
                return Step("subtract", inputs)
            case "concatenate":
                return Step("concatenate", inputs, axis=ir.IntegerAttr(op.attributes["dimension"]).value)
            case "broadcast_in_dim" | "dynamic_broadcast_in_dim":
                axes = tuple(ir.DenseI64ArrayAttr(op.attributes["broadcast_dimensions"]))
                return Step("broadcast", inputs[:1], (axes,))
            case "convert":
                return conversion(inputs[0], _dtype(op.operands[0]), _dtype(op.result))
            case "complex" if (conjugated := _conjugated(op)) is not None:
                return Step("conjugate", (self._at(conjugated, self.scope),))
            case "dot_general" if len({_dtype(x) for x in (*op.operands, op.result)}) == 1:
                numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
                if not numbers.lhs_contracting_dimensions:
                    return outer_product(inputs, (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions))
        return None

    def users(self) -> Iterator["MlirValue | None"]:
        for use in self.value.uses:
            op = use.owner.operation
            if op.name == "func.return" and self.scope:
                yield self._at(self.scope[-1].results[use.operand_number], self.scope[:-1])
            elif op.name == "func.call":
                yield self._at(self._body(op).arguments[use.operand_number], (*self.scope, op))
            elif _kind(op) in _OPAQUE:
                yield None
            else:
                yield from (self._at(result, self.scope) for result in op.results)

    def _at(self, value: ir.Value, scope: tuple[ir.Operation, ...]) -> "MlirValue":
        return MlirValue(value, self.module, self.explicit, scope, self.guessed)

    def _body(self, call: ir.Operation) -> ir.Block:
        return self.module.symbol_table[ir.FlatSymbolRefAttr(call.attributes["callee"]).value].regions[0].blocks[0]

    def _origin_of_argument(self, argument: ir.BlockArgument) -> Origin:
        owner = argument.owner.owner.operation
        if owner.name == "sdy.manual_computation":
            return Origin("view", (self._at(owner.operands[argument.arg_number], self.scope),))
        if self.scope:
            return Origin("same", (self._at(self.scope[-1].operands[argument.arg_number], self.scope[:-1]),))
        if owner.name != "func.func" or self.guessed or _function_name(owner) in _ENTRIES:
            return Origin("stored")
        waiting = self.module.cached_primitive_lowerings.setdefault(_Waiting, _Waiting())
        candidates = waiting.of_type(argument.type, self.module.module, owner)
        return Origin("argument", tuple(MlirValue(x, self.module, self.explicit, guessed=True) for x in candidates))


class _Waiting:
    """The values of unfinished functions that nothing has used, but for calls and dots.

    If a caller computes an argument for XLA to fuse, it is one of these. Taking it for the wrong one costs no more than
    a product that stays with XLA. Each operation is looked at once, however many functions ask.
    """

    def __init__(self) -> None:
        self._functions_seen = 0
        self._unfinished: dict[ir.Operation, tuple[int, dict[ir.Type, list[ir.Value]]]] = {}

    def of_type(self, wanted: ir.Type, module: ir.Module, callee: ir.Operation) -> list[ir.Value]:
        for op in _operations_from(module.body, self._functions_seen):
            self._functions_seen += 1
            if op.name == "func.func":
                self._unfinished[op] = 0, collections.defaultdict(list)

        found = []
        for function, (seen, by_type) in list(self._unfinished.items()):
            block = function.regions[0].blocks[0]
            if len(block.operations) and block.operations[-1].operation.name == "func.return":
                del self._unfinished[function]
            elif function != callee:
                for op in _operations_from(block, seen):
                    for result in op.results:
                        by_type[result.type].append(result)
                self._unfinished[function] = len(block.operations), by_type
                found += _latest_waiting(by_type[wanted])
        return found


def _latest_waiting(values: list[ir.Value]) -> list[ir.Value]:
    """Drops from `values` those that it passes, which stay used."""
    latest: list[ir.Value] = []
    while values and len(latest) < _MOST_CANDIDATES:
        value = values.pop()
        if all(_kind(use.owner.operation) in ("call", "dot_general") for use in value.uses):
            latest.append(value)
    values += reversed(latest)
    return latest


def _operations_from(block: ir.Block, start: int) -> list[ir.Operation]:
    operations = block.operations
    return [operations[index].operation for index in range(start, len(operations))]


def _function_name(function: ir.Operation) -> str:
    """Without the number that makes it unique."""
    return ir.StringAttr(function.attributes["sym_name"]).value.rstrip("_0123456789")


def _shape(value: ir.Value) -> tuple[int | None, ...]:
    shape = value.type.shape if isinstance(value.type, ir.RankedTensorType) else ()
    return tuple(None if size < 0 else size for size in shape)


def _dtype(value: ir.Value) -> Any:
    """None if no kernel reads it."""
    element = ir.RankedTensorType(value.type).element_type
    return next((t for t in (*EIGHT_BIT, F16, BF16, F32, F64, C64, C128) if mlir.dtype_to_ir_type(t) == element), None)


def _maker(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def _conjugated(op: ir.Operation) -> ir.Value | None:
    """JAX writes the conjugate of `x` as `complex(real(x), -imag(x))`."""

    def under(value: ir.Value | None, kind: str) -> ir.Value | None:
        maker = None if value is None else _maker(value)
        if maker is not None and _kind(maker) == "sharding_constraint":  # On an explicit mesh one follows each.
            return under(maker.operands[0], kind)
        return maker.operands[0] if maker is not None and _kind(maker) == kind else None

    real, imaginary = under(op.operands[0], "real"), under(under(op.operands[1], "negate"), "imag")
    return real if real is not None and imaginary is not None and real == imaginary else None


def _kind(op: ir.Operation) -> str:
    """Its name without the dialect."""
    name = op.name.partition(".")[2]
    annotates = name == "custom_call" and ir.StringAttr(op.attributes["call_target_name"]).value in _ANNOTATIONS
    return "annotation" if annotates else name


def _describe(op: ir.Operation, explicit: bool) -> tuple[Operation, Any]:
    def integers(name: str) -> tuple[int, ...]:
        return tuple(ir.DenseI64ArrayAttr(op.attributes[name]))

    def terms(axes: Any) -> int:
        return math.prod(_shape(op.operands[0])[axis] or 1024 for axis in axes)

    match kind := _kind(op):
        case "annotation":
            return "view", None
        case "sharding_constraint":
            # On an explicit mesh one follows every operation, and a second one is the user's own.
            before = op.operands[0]
            second = isinstance(before, ir.OpResult) and before.owner.operation.name == op.name
            return "same" if explicit and not second else "view", None
        case "dot_general":
            numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
            return "sum", terms(numbers.lhs_contracting_dimensions)
        case "reduce":
            return "sum", terms(integers("dimensions"))
        case "transpose":
            return "transpose", integers("permutation")
        case "convert":
            if op.operands[0].type == op.result.type:  # Only the weak type changes.
                return "same", None
            return "convert", _dtype(op.operands[0])
        case "broadcast_in_dim":
            axes, sizes = integers("broadcast_dimensions"), [_shape(x) for x in (op.operands[0], op.result)]
            adds_nothing = math.prod(filter(None, sizes[0])) == math.prod(filter(None, sizes[1]))
            return "reshape" if adds_nothing and list(axes) == sorted(axes) else "move", None
        case "slice":
            return "slice" if set(integers("strides")) <= {1} else "move", None
        case "constant":
            # MLIR's bindings raise on a complex attribute.
            is_complex = isinstance(ir.RankedTensorType(op.result.type).element_type, ir.ComplexType)
            attribute = None if is_complex else op.attributes["value"]
            if isinstance(attribute, ir.DenseFPElementsAttr) and attribute.is_splat:
                return "constant", ir.FloatAttr(attribute.get_splat_value()).value
            return "constant", None
    return "stored" if kind in _OPAQUE else _OPERATIONS.get(kind, "arithmetic"), None
