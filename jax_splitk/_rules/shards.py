"""One device's share of a product, once it is known which mesh axes split which labels."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jax_splitk._product.blocks import count_blocks
from jax_splitk._product.dtypes import I32
from jax_splitk._product.labels import GROUP_OFFSET, GROUP_SIZES, Product, Size, keep
from jax_splitk._product.ragged import as_int32, ends_of


def count(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


@dataclasses.dataclass(frozen=True)
class Split:
    """`sizes` are those of the whole product, and `axes` has the mesh axes that each label is split over."""

    product: Product
    sizes: Mapping[str, Size]
    mesh: Any
    axes: Mapping[str, tuple[str, ...]]

    def axes_of(self, labels: str) -> tuple[str, ...]:
        return tuple(axis for label in labels for axis in self.axes.get(label, ()))

    def spec(self, labels: str, whole: str = "") -> PartitionSpec:
        return PartitionSpec(*(None if label in whole else self.axes.get(label) for label in labels))

    @property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        """Every device has the sizes of all groups, and all of a table along an axis where shards cut its blocks."""
        whole = {role: keep(self.product.counted(role), self._finer_steps) for role in self.product.tables}
        whole[GROUP_SIZES] = self.product.counted(GROUP_SIZES)
        return tuple(self.spec(labels, whole.get(role, "")) for role, labels in self.product.inputs)

    def is_padded(self, label: str) -> bool:
        return bool(self.sizes[label] % count(self.mesh, self.axes_of(label)) != 0)

    def zero_padding(self, x: jax.Array, labels: str) -> jax.Array:
        """Where K does not divide evenly, XLA fills the last shards with anything at all."""
        for label in filter(self.is_padded, keep(labels, self.product.summed)):
            index = self._start(label) + lax.broadcasted_iota(I32, x.shape, labels.index(label))
            x = lax.select(index < self.sizes[label], x, lax.full_like(x, 0))
        return x

    def local_types(self, avals: Mapping[str, ShapedArray]) -> tuple[Product, dict[str, ShapedArray]]:
        product, types = self._local_product, {}
        steps = dict(product.scaling.steps) if product.scaling else {}
        for role, labels in product.inputs:
            shares = {label: self._share(label) for label in labels}
            for label in product.counted(role):
                given = avals[role].shape[labels.index(label)]
                shares[label] = count_blocks(shares[label], steps[label]) if label in steps else given
            types[role] = ShapedArray(tuple(shares.values()), avals[role].dtype)
        return product, types

    def localised(self, operands: Mapping[str, jax.Array]) -> tuple[Product, dict[str, jax.Array]]:
        """On one device: its own product, with the tables and the groups of its own shard."""
        product, arrays = self._local_product, dict(operands)
        for role in product.tables:
            for label in keep(product.counted(role), self._finer_steps):
                starts = self._start(label) + self._finer_steps[label] * lax.iota(I32, self._blocks(label))
                axis = product.labels[role].index(label)
                arrays[role] = jnp.take(arrays[role], starts // self._steps[label], axis, mode="clip")
        if product.ragged is None:
            return product, arrays

        cut, group, _ = product.ragged
        axis = product.labels[GROUP_SIZES].index(group)
        if cut in self.axes:
            ends = jnp.clip(ends_of(arrays[GROUP_SIZES], self.sizes[cut], axis) - self._start(cut), 0, self._share(cut))
            arrays[GROUP_SIZES] = jnp.diff(ends, axis=axis, prepend=0)
        if group in self.axes:
            first = as_int32(arrays.get(GROUP_OFFSET, jnp.int32(0)))
            arrays[GROUP_OFFSET] = jnp.minimum(first, arrays[GROUP_SIZES].shape[axis]) + self._start(group)
            product = product.with_input(GROUP_OFFSET, product.labels.get(GROUP_OFFSET, ""))
        return product, arrays

    @property
    def _local_product(self) -> Product:
        scaling, ragged = self.product.scaling, self.product.ragged
        return self.product.replace(
            sharding=None,
            scaling=scaling and dataclasses.replace(scaling, steps=tuple((self._steps | self._finer_steps).items())),
            ragged=ragged and ragged._replace(held=self._share(ragged.group)),
        )

    @property
    def _steps(self) -> dict[str, int]:
        return dict(self.product.scaling.steps) if self.product.scaling else {}

    @property
    def _finer_steps(self) -> dict[str, int]:
        """For each label along which a shard does not hold whole blocks, a size of block of which it does."""
        shares = {label: self._share(label) for label in keep("".join(self._steps), self.axes)}
        return {
            label: math.gcd(share, self._steps[label]) if isinstance(share, int) else 1
            for label, share in shares.items()
            if share % self._steps[label] != 0 or self.is_padded(label)
        }

    def _blocks(self, label: str) -> Size:
        return self._share(label) // self._finer_steps[label]

    def _share(self, label: str) -> Size:
        return count_blocks(self.sizes[label], count(self.mesh, self.axes_of(label)))

    def _start(self, label: str) -> jax.Array:
        start: jax.Array = lax.axis_index(self.axes[label]) * self._share(label)
        return start
