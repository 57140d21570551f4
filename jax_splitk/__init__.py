"""Split-K matrix products for JAX: fast where the output is small and K is long."""

from jax_splitk import formats, linalg
from jax_splitk._config import Config
from jax_splitk._dots import dot_general, einsum, matmul
from jax_splitk._export import export_safety_checks
from jax_splitk._gemm import gemm, partials, reduce
from jax_splitk._gram import gram
from jax_splitk._plan import plan
from jax_splitk._quantize import quantize
from jax_splitk._quantized import Quantized
from jax_splitk._ragged import ragged_dot, ragged_dot_general
from jax_splitk._rewrite.entries import Report, ReportEntry
from jax_splitk._rewrite.transform import report, rewrite
from jax_splitk._rules import (
    derivatives,  # noqa: F401 (they register the primitive's rules)
    lowering,  # noqa: F401 (they register the primitive's rules)
)
from jax_splitk._rules.checkpoint import dots_saveable
from jax_splitk._rules.planning import Plan

__all__ = [
    "Config",
    "Plan",
    "Quantized",
    "Report",
    "ReportEntry",
    "dot_general",
    "dots_saveable",
    "einsum",
    "export_safety_checks",
    "formats",
    "gemm",
    "gram",
    "linalg",
    "matmul",
    "partials",
    "plan",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "reduce",
    "report",
    "rewrite",
]
