"""Walks a jaxpr and the functions inside it, and decides each product: it moves, it stays with XLA, or it is refused.

`rewrite` and `report` are this one walk, so they cannot disagree. A product takes the place of a dot and of some of
its neighbours, with the same types, so nothing is traced again and no other primitive needs a rule. `groups` then
changes the order of the equations.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var

from jax_splitk._config import Config, demands
from jax_splitk._linalg.primitive import factor_p, plan_factorisation
from jax_splitk._lowering import route
from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite import dequantisation, epilogues, foreign, groups, hessians, reductions, rounding, substitute
from jax_splitk._rewrite.entries import FACTORISATION, ReportEntry, signature
from jax_splitk._rewrite.intercept import intercepted, intercepted_hijax, with_hijax_params
from jax_splitk._rewrite.late_rules import LATE_RULES
from jax_splitk._rewrite.makings import record_makings
from jax_splitk._rewrite.tracing import Traced
from jax_splitk._rules.jaxpr_values import Scope, open_jaxpr
from jax_splitk._rules.ordered_sum import ordered_sum_p
from jax_splitk._rules.planning import Plan, plan_equation, plan_group
from jax_splitk._rules.primitive import product_p
from jax_splitk._rules.rounded import rounded_p
from jax_splitk._rules.scalar_bodies import SCALAR_BODIES, in_scalar_body

Where = Callable[[ReportEntry], Any]

# Their jaxprs are compiled into a kernel of their own, which cannot make a custom call.
_KERNELS = frozenset({"pallas_call", "core_map", "mpmd_map"})
# Their jaxprs stand for something that a compiler may do better, so only a config that rules out XLA opens them.
_STAND_INS = frozenset({"composite", "custom_partitioning"})
# Products that no kernel here computes.
_OTHER_PRODUCTS = frozenset(
    {
        *("scaled_matmul_wrapper", "wgmma_ref"),
        *("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"),
    }
)
_UNKNOWN = "unknown source"


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where the walk is.

    Attributes:
        source: The innermost line of the user's. A dot in one of JAX's own jitted functions has none of its own.
        barrier: Why no dot here can move, if none can.
        runs: False in a jaxpr that is kept only for derivatives, which a report leaves out.
        scope: The jaxpr that the walk is in, where plans are made.
        call: The equation of that jaxpr which calls the next, if XLA inlines it.
        answers: All that `where` has said in this walk. The same answers must give the same jaxpr.
        operation: What a report calls the equation that the walk is at.
        shared: By result, the plans of the jaxpr's products that share a call.
        listed: By result, where the jaxpr's products are in the report.
    """

    source: str = _UNKNOWN
    barrier: str | None = None
    runs: bool = True
    scope: Scope | None = None
    call: JaxprEqn | None = None
    answers: list[bool] = dataclasses.field(default_factory=list)
    operation: str = "dot"
    shared: Mapping[Var, Plan] = dataclasses.field(default_factory=dict)
    listed: dict[Var, int] = dataclasses.field(default_factory=dict)


class Rewriter:
    """Moves products under one config. Given a list as `entries`, it adds each product to that and refuses none."""

    def __init__(
        self,
        config: Config,
        where: Where | None = None,
        device: jax.Device | str | None = None,
        entries: list[ReportEntry] | None = None,
    ) -> None:
        self._config, self._where, self._device, self._entries = config, where, device, entries
        self._strict = bool(demands(config))
        self._plans = where is not None or entries is not None
        # JAX caches compilations by the identity of a jaxpr, so the same one must come back. None means unchanged.
        self._results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def evaluate(self, traced: Traced) -> Any:
        """Runs a traced call with its products moved."""
        return traced.finish(self._run(traced.jaxpr, traced.arrays))

    def intercept(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with its products moved one at a time, for one that cannot be traced as a whole."""
        return intercepted(function, self._bind)

    def walk(self, jaxpr: Any) -> Any:
        """Takes and returns a `Jaxpr` or a `ClosedJaxpr`."""
        return record_makings(self._jaxpr(jaxpr, _Place()))

    def _run(self, jaxpr: ClosedJaxpr, arrays: Sequence[Any]) -> list[Any]:
        closed = self.walk(jaxpr)
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays)

    def _bind(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        if "_prim" in params:
            return primitive.bind(*args, **params | {"_prim": self._in_hijax(params["_prim"], _Place())})
        changes = self._config.batch_invariant and (primitive is lax.reduce_sum_p or primitive in rounding.ARITHMETIC)
        if primitive.ref_primitive or (_is_inert(primitive, params) and not changes):
            return primitive.bind(*args, **params)
        results = self._run(jax.make_jaxpr(lambda: primitive.bind(*args, **params))(), ())
        return results if primitive.multiple_results else results[0]

    def _jaxpr(self, jaxpr: Any, place: _Place) -> Any:
        known = self._results.setdefault(jaxpr, {})
        key: tuple[Any, ...] = (place.barrier,)
        if self._plans or key not in known:
            before = len(place.answers)
            result = self._equations(jaxpr, place)
            key += tuple(place.answers[before:])
            known.setdefault(key, None if result is jaxpr else result)
        return known[key] or jaxpr

    def _equations(self, jaxpr: Any, outer: _Place) -> Any:
        if open_jaxpr(jaxpr) is not jaxpr:  # Before jax 0.11, a closed jaxpr wraps an open one.
            result = self._jaxpr(jaxpr.jaxpr, outer)
            return jaxpr if result is jaxpr.jaxpr else jaxpr.replace(jaxpr=result)

        if not (outer.barrier or self._strict or self._where):
            jaxpr = hessians.as_weighted_grams(jaxpr)
        jaxpr, moves = (jaxpr, {}) if outer.barrier else self._moves(jaxpr)
        if self._plans:  # A plan depends on the product's neighbours, as they will be once they have moved too.
            moved = jaxpr.replace(eqns=substitute.apply(jaxpr, jaxpr.eqns, moves))
            scope = Scope(moved, outer.scope, outer.call)
            outer = dataclasses.replace(outer, scope=scope, call=None, listed={})
            outer = dataclasses.replace(outer, shared=self._shared_plans(moved, outer))

        eqns = []
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in substitute.DOTS:
                if not self._may_move(eqn, moves.get(eqn), _within(outer, eqn)):
                    moves.pop(eqn, None)
            elif eqn.primitive is product_p:
                self._list_call(moves[eqn].eqn if eqn in moves else eqn, _within(outer, eqn))
            else:
                if self._orders(eqn, outer):
                    moves[eqn] = reductions.move(eqn)
                eqn = self._other(eqn, outer)
            eqns.append(eqn)
        eqns = substitute.apply(jaxpr, eqns, moves)
        if self._config.batch_invariant and not outer.barrier:
            eqns = rounding.apply(eqns)
        if not outer.barrier:
            if self._where is not None:
                self._list_again(jaxpr.replace(eqns=eqns), outer)
            eqns, _ = groups.gather(jaxpr, eqns)
        return jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    def _moves(self, jaxpr: Jaxpr) -> tuple[Jaxpr, dict[JaxprEqn, substitute.Move]]:
        """An equal jaxpr, and what each of its products is to become unless it is held back."""
        jaxpr = dequantisation.exposed(jaxpr, self._config)
        moves = dequantisation.with_codes(jaxpr, substitute.moves_in(jaxpr, self._config))
        return jaxpr, moves if self._config.batch_invariant else epilogues.fold(jaxpr, moves)

    def _shared_plans(self, jaxpr: Jaxpr, place: _Place) -> dict[Var, Plan]:
        if place.barrier:
            return {}
        assert place.scope is not None
        _, found = groups.gather(jaxpr, jaxpr.eqns)
        return {var: plan for group in found for var, plan in plan_group(group, place.scope, self._device).items()}

    def _list_again(self, jaxpr: Jaxpr, before: _Place) -> None:
        """What `where` has held back shares no call, which changes the plans of the others."""
        if self._entries is None or not before.shared:
            return
        place = dataclasses.replace(before, shared=self._shared_plans(jaxpr, before))
        for eqn in jaxpr.eqns:
            if eqn.primitive is product_p and (index := place.listed.get(eqn.outvars[0])) is not None:
                self._entries[index] = dataclasses.replace(self._entries[index], plan=self._plan(eqn, place))

    def _may_move(self, dot: JaxprEqn, move: substitute.Move | None, place: _Place) -> bool:
        if move is None:
            self._leave(dot, place, place.barrier or substitute.obstacle(dot) or "")
            return False
        new = move.eqn
        if not self._admits(new, place, lambda: self._plan(new, place)):
            return False
        if self._entries is None:
            product = new.params["product"]
            try:
                route.check(product, product.by_role(avals_of(*new.invars)))
            except ValueError as error:
                raise _located(str(error), dot, place) from None
        return True

    def _list_call(self, eqn: JaxprEqn, place: _Place) -> None:
        """For a direct call to this library, which `where` is not asked about."""
        if self._entries is not None and eqn.params["product"].kind != "reduce":
            self._list(eqn, place, self._plan(eqn, place))

    def _orders(self, eqn: JaxprEqn, outer: _Place) -> bool:
        """Whether it is a sum that is to get a fixed order. What cannot get one is listed, and never refused."""
        if not (self._config.batch_invariant or eqn.primitive is ordered_sum_p) or not reductions.may_vary(eqn):
            return False
        place = dataclasses.replace(_within(outer, eqn), operation=reductions.name_of(eqn))
        if why := reductions.obstacle(eqn, place.barrier):
            self._list(eqn, place, reductions.unpromised(why))
        elif eqn.primitive is lax.reduce_sum_p:
            return self._admits(eqn, place, lambda: self._plan(eqn, place))
        elif self._entries is not None:  # An inner `rewrite` has moved it.
            self._list(eqn, place, self._plan(eqn, place))
        return False

    def _other(self, eqn: JaxprEqn, outer: _Place) -> JaxprEqn:
        if eqn.primitive is factor_p:
            if self._entries is not None:
                place = dataclasses.replace(_within(outer, eqn), operation=FACTORISATION)
                self._list(eqn, place, plan_factorisation(eqn, self._device))
            return eqn
        if _is_inert(eqn.primitive, eqn.params):
            return eqn
        name, place = eqn.primitive.name, _within(outer, eqn)
        if name in _OTHER_PRODUCTS:
            self._leave(eqn, place, f"no kernel computes {name}")
            return eqn
        if "_prim" in eqn.params:
            return self._hijax(eqn, place)

        if name in SCALAR_BODIES:
            place = dataclasses.replace(place, barrier=in_scalar_body(name))
        elif name in _KERNELS or (name in _STAND_INS and not self._strict):
            place = dataclasses.replace(place, barrier=f"it is inside {name}")
        elif place.barrier is None and name not in LATE_RULES:
            has_jaxprs = any(map(foreign.is_jaxprs, eqn.params.values()))
            is_foreign = not foreign.is_plain(eqn.primitive) and (not has_jaxprs or foreign.holds_functions(eqn))
            if is_foreign or name == "composite":
                enclosed = self._foreign(eqn, place, has_jaxprs)
                if enclosed is not None:
                    return enclosed
        return self._in_params(eqn, place)

    def _foreign(self, eqn: JaxprEqn, place: _Place, has_jaxprs: bool) -> JaxprEqn | None:
        """Encloses a primitive whose rules may make products, where the config rules out XLA."""
        encloses = self._strict and foreign.can_enclose(eqn)
        if not encloses and (has_jaxprs or not (self._strict or self._entries is not None)):
            return None
        inside, found = f"it is inside {eqn.primitive.name}", foreign.probe(eqn)
        if found.unreached:
            self._leave(eqn, place, f"{inside}, whose lowering rule writes the dot itself")
        for product in found.products:
            self._jaxpr(product, place if encloses else dataclasses.replace(place, barrier=inside))
        symbolic = found.failed and not _has_known_sizes(eqn)
        if encloses and (found.products or symbolic or foreign.holds_functions(eqn)):
            return foreign.enclose(eqn, self.intercept)
        return None

    def _hijax(self, eqn: JaxprEqn, place: _Place) -> JaxprEqn:
        prim = eqn.params["_prim"]
        # Its expansion is traced only when it is lowered, which is too late for a report.
        if self._entries is not None and eqn.primitive.name == "call_hi_primitive":
            expansion = jax.make_jaxpr(functools.partial(eqn.primitive.to_lojax, _prim=prim))
            self._jaxpr(expansion(*avals_of(*eqn.invars)), place)
            return eqn
        return eqn.replace(params=eqn.params | {"_prim": self._in_hijax(prim, place)})

    def _in_hijax(self, prim: Any, place: _Place) -> Any:
        if type(prim).__name__ == "RematTraced" and "jaxpr" in prim.params:  # It derives all its rules from that.
            return with_hijax_params(prim, jaxpr=record_makings(self._jaxpr(prim.jaxpr, place)))
        return intercepted_hijax(prim, self._bind, self)

    def _in_params(self, eqn: JaxprEqn, place: _Place) -> JaxprEqn:
        if place.scope is not None and place.scope.callee(eqn):
            place = dataclasses.replace(place, call=eqn)
        changes = {}
        for name, value in eqn.params.items():
            if isinstance(value, Jaxpr | ClosedJaxpr):
                changes[name] = self._jaxpr(value, place)
            elif foreign.is_jaxprs(value):
                places = _places_of(eqn, value, place)
                items = [self._jaxpr(x, at) if x and at else x for x, at in zip(value, places, strict=True)]
                changes[name] = value if items == list(value) else getattr(type(value), "_make", tuple)(items)
        if place.barrier is None:
            for name, wrap in LATE_RULES.get(eqn.primitive.name, {}).items():
                if name in eqn.params:
                    changes[name] = wrap(eqn.params[name], self)
        unchanged = all(value is eqn.params[name] for name, value in changes.items())
        return eqn if unchanged else eqn.replace(params=eqn.params | changes)

    def _leave(self, eqn: JaxprEqn, place: _Place, why: str) -> None:
        """For a product that cannot move. Raises if it has to."""
        refusal = f"Config({demands(self._config)}) needs a jax_splitk kernel, but {why}"
        admitted = self._admits(eqn, place, lambda: Plan(reason=refusal if self._strict else why))
        if admitted and self._strict and self._entries is None:
            raise _located(refusal, eqn, place)

    def _admits(self, eqn: JaxprEqn, place: _Place, make_plan: Callable[[], Plan]) -> bool:
        """Asks `where` about a product, and lists it."""
        if not self._plans:
            return True
        plan = make_plan()
        admitted = self._where is None or bool(self._where(_entry(eqn, place, plan)))
        place.answers.append(admitted)
        self._list(eqn, place, plan if admitted else Plan(reason="where= holds it back"))
        return admitted

    def _list(self, eqn: JaxprEqn, place: _Place, plan: Plan) -> None:
        if self._entries is not None and place.runs:
            place.listed.update(dict.fromkeys(eqn.outvars, len(self._entries)))
            self._entries.append(_entry(eqn, place, plan))

    def _plan(self, eqn: JaxprEqn, place: _Place) -> Plan:
        if not _has_known_sizes(eqn):
            return Plan(reason="its sizes are symbolic, so its plan is chosen where it runs")
        if eqn.primitive is not product_p:
            return reductions.plan(eqn, self._device)
        assert place.scope is not None
        try:
            plan = place.shared.get(eqn.outvars[0]) or plan_equation(eqn, place.scope, self._device)
        except ValueError as refusal:
            if route.may_fall_back(eqn.params["product"]):
                raise
            return Plan(reason=str(refusal))
        steps = plan.kernel != "xla" and epilogues.in_words(eqn.params["product"])
        return dataclasses.replace(plan, reason=f"{plan.reason}, and its epilogue has {steps}") if steps else plan


@functools.lru_cache(maxsize=256)
def rewriter_for(config: Config) -> Rewriter:
    """Shared, so that what it has rewritten is not compiled again."""
    return Rewriter(config)


def _is_inert(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """Whether it neither is a product nor holds one."""
    if primitive.name in substitute.DOTS or primitive.name in _OTHER_PRODUCTS or primitive.name in LATE_RULES:
        return False
    is_plain = foreign.is_plain(primitive) or primitive in (ordered_sum_p, rounded_p)
    return is_plain and not any(map(foreign.is_jaxprs, params.values()))


def _places_of(eqn: JaxprEqn, jaxprs: Any, place: _Place) -> list[_Place | None]:
    """For each of a tuple of jaxprs. None is a branch of `platform_dependent` that is never lowered beside ours."""
    if eqn.primitive is lax.linear_solve_p:  # It also carries the jaxprs for its derivatives.
        return [dataclasses.replace(place, runs=place.runs and name == "solve") for name in jaxprs._fields]
    branches = eqn.params.get("branches_platforms") or [None] * len(jaxprs)
    return [place if platforms is None or set(platforms) & set(route.PLATFORMS) else None for platforms in branches]


def _within(outer: _Place, eqn: JaxprEqn) -> _Place:
    return dataclasses.replace(outer, source=source_info_util.summarize(eqn.source_info) or outer.source)


def _located(message: str, eqn: JaxprEqn, place: _Place) -> ValueError:
    source = "" if place.source == _UNKNOWN else f", at {place.source}"
    return ValueError(f"{message}. The product is {signature(eqn)}{source}")


def _entry(eqn: JaxprEqn, place: _Place, plan: Plan) -> ReportEntry:
    return ReportEntry(place.source, signature(eqn), plan, place.operation)


def _has_known_sizes(eqn: JaxprEqn) -> bool:
    shapes = [aval.shape for aval in avals_of(*eqn.invars) if isinstance(aval, ShapedArray)]
    return all(isinstance(size, int) for shape in shapes for size in shape)
