"""direct.Product for several right operands in one call."""

import numpy as np
from direct import WORKSPACE_LIMIT, Product
from scaled import Codes, ScaledProduct

from jax_splitk import _planner


class Stacked(ScaledProduct):
    """`x` by each of `matrices`, which are `[n, k]` arrays or `Codes`. `order` is how the arrays are stored."""

    def __init__(self, back_end, x, matrices, order="N", **options):
        self.matrices, self.order = matrices, order
        b = np.concatenate([w.compute() if isinstance(w, Codes) else w for w in matrices]).T
        Product.__init__(self, back_end, x, b, **options)

    def _place(self, name, array, labels, transposed):
        if name == "a":
            return Product._place(self, name, array, labels, transposed)
        first, coded = self.matrices[0], isinstance(self.matrices[0], Codes)
        arrays = [(w.values, w.scales, w.zeros) if coded else (w, None, None) for w in self.matrices]
        orders = first.orders if coded else self.order * 3
        values, scales, zeros = (
            [self._table(f"b{j}.{i}", x[j], labels[1], order == "T") for i, x in enumerate(arrays) if x[j] is not None]
            for j, order in enumerate(orders)
        )
        tables = {"scales": scales[0], "zeros": zeros[0] if zeros else None, "block": first.block} if coded else {}
        load = _planner.Load(array.dtype.name, values[1:], later_scales=scales[1:], later_zeros=zeros[1:], **tables)
        self.loads = {"b_load": load, "stacked": True}
        return values[0]

    candidates = Product.candidates

    def joined_plans(self, device):
        plans = _planner.candidates(self.call, _planner.device_named(device), WORKSPACE_LIMIT)
        return [plan for plan in plans if not plan.apart]
