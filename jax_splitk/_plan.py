"""Says how a product would run, without running it."""

from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from jax_splitk._config import Config
from jax_splitk._gemm import gemm
from jax_splitk._lowering.route import UNREDUCED
from jax_splitk._rules.planning import Plan, makers_in, plan_equation
from jax_splitk._rules.primitive import product_p


def plan(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    config: Config | None = None,
    device: jax.Device | str | None = None,
) -> Plan:
    """How `gemm` would run with these arguments, from the planner that the kernels use.

    Args:
        a, b: Arrays, `jax.ShapeDtypeStruct`s or `Quantized`s. One object given twice is planned as one array, as in
            `x.T @ x`.
        device: A `jax.Device`, or a name such as `"H100"`, `"A100"` or `"cpu"`, which needs no GPU. By default, JAX's
            own.
    """

    def product(*arrays: jax.Array) -> jax.Array:
        return gemm(
            arrays[0],
            arrays[-1],
            trans_a=trans_a,
            trans_b=trans_b,
            precision=precision,
            preferred_element_type=preferred_element_type,
            config=config,
        )

    jaxpr = jax.make_jaxpr(product)(*((a,) if a is b else (a, b))).jaxpr
    eqn = next((eqn for eqn in jaxpr.eqns if eqn.primitive is product_p), None)
    return Plan(reason=UNREDUCED) if eqn is None else plan_equation(eqn, makers_in(jaxpr), device)
