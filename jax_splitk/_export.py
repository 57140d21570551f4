"""What `jax.export` has to be told about the custom calls."""

import jax

from jax_splitk._linalg.local import QR_TARGET, SVD_TARGET
from jax_splitk._lowering import custom_call


def export_safety_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """What to pass to `jax.export.export` as `disabled_checks`.

    JAX refuses to export custom calls that it does not know to be stable. These are: later versions of jax_splitk run
    what this one exports. The process that calls the exported program must import jax_splitk.
    """
    factorisations = map(jax.export.DisabledSafetyCheck.custom_call, (QR_TARGET, SVD_TARGET))
    return *custom_call.export_safety_checks(), *factorisations
