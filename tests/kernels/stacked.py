"""direct.Product for several products in one call."""

import functools

import numpy as np
from direct import WORKSPACE_LIMIT, Product
from scaled import Codes, ScaledProduct

from jax_splitk import _planner


class Results:
    """Those of the products, side by side."""

    def __init__(self, parts):
        self.parts = parts

    def poison(self):
        for part in self.parts:
            part.memory["out"].poison()

    def read(self):
        return np.hstack(
            [part.memory["out"].read().T if part.trans_out else part.memory["out"].read() for part in self.parts]
        )


class Stacked(Product):
    """`x` by each of `matrices`, which are `[n, k]` arrays or `Codes`. `order` is how the arrays are stored.

    `own` has further options for each product.
    """

    def __init__(self, back_end, x, matrices, order="N", *, own=None, gated=False, **options):
        self.parts, self.gated = [], gated
        for w, more in zip(matrices, own or [{}] * len(matrices), strict=True):
            more = options | more | {"memory_of_a": self.parts[0].memory["a"] if self.parts else None}
            layout = "NT" if order == "N" else "NN"
            coded = isinstance(w, Codes)
            self.parts.append(
                ScaledProduct(back_end, x, w, **more) if coded else Product(back_end, x, w.T, layout, **more)
            )
        vars(self).update(vars(self.parts[0]), trans_out=False, memory={"out": Results(self.parts)})
        self.activation = next((x.activation for x in self.parts if x.activation in ("gelu", "silu")), None)
        self.call = _planner.stack([part.call for part in self.parts], gated)

    @functools.cached_property
    def exact(self):
        first, *later = (part.exact for part in self.parts)
        return np.hstack([first, *(x * first if self.gated else x for x in later)])

    def joined_plans(self, device):
        plans = _planner.candidates(self.call, _planner.device_named(device), WORKSPACE_LIMIT)
        return [plan for plan in plans if not plan.apart]
