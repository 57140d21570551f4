"""Split-K matrix products for JAX: fast where the output is small and K is long."""

from jax_splitk import _lowering  # noqa: F401 (registers the primitive's rules)
from jax_splitk._config import Config
from jax_splitk._custom_call import export_safety_checks
from jax_splitk._dots import dot_general, einsum, matmul
from jax_splitk._gemm import gemm, partials, reduce
from jax_splitk._plan import Plan, plan

__all__ = [
    "Config",
    "Plan",
    "dot_general",
    "einsum",
    "export_safety_checks",
    "gemm",
    "matmul",
    "partials",
    "plan",
    "reduce",
]
