"""QR, SVD and least squares of a tall matrix in terms of the primitive, each with its derivative.

Each has a rule of its own: through QR's, which inverts R, a singular matrix would give the others NaNs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from jax_splitk._dots import matmul
from jax_splitk._linalg.primitive import factor
from jax_splitk._rules.primitive import vary_alike

Array = jax.Array
_dot = functools.partial(jnp.matmul, precision="highest")


def _adjoint(x: Array) -> Array:
    return x.conj().mT


def _inner(x: Array, y: Array) -> Array:
    """`x^H y`, summed over the rows wherever they are."""
    sharding = jax.typeof(x).sharding
    whole = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:-2])) if sharding.mesh.explicit_axes else None
    return matmul(_adjoint(x), y, precision="highest", out_sharding=whole)


def _like(x: Array, model: Array) -> Array:
    """On an explicit mesh, `x` with the sharding of `model`."""
    sharding = jax.typeof(model).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def _diagonal(x: Array) -> Array:
    return jnp.where(_identity(x), x, 0).sum(-1)


def _identity(x: Array) -> Array:
    return lax.expand_dims(jnp.eye(x.shape[-1], dtype=bool), range(x.ndim - 2))


def _reciprocal(x: Array, wanted: Array) -> Array:
    """Zero where it is not wanted, in its derivative too."""
    return jnp.where(wanted, 1 / jnp.where(wanted, x, 1), 0)


@jax.custom_jvp
def qr(a: Array) -> tuple[Array, Array]:
    q, r = factor("qr", a)
    return q, r


@qr.defjvp
def _qr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    q, r = qr(*primals)
    da = _like(*tangents, q)
    inverse = lax.linalg.triangular_solve(r, _identity(r).astype(r.dtype) + jnp.zeros_like(r), left_side=True)
    # Q^H dA R^-1 is Q^H dQ, which is skew, plus dR R^-1, which is upper triangular with a real diagonal.
    both = _dot(_inner(q, da), inverse)
    upper = jnp.triu(both + _adjoint(both)) - jnp.where(_identity(r), both.real, 0).astype(r.dtype)
    return (q, r), (_dot(da, inverse) - _dot(q, upper), _dot(upper, r))


@jax.custom_jvp
def r_factor(a: Array) -> Array:
    return factor("r", a)[0]


@r_factor.defjvp
def _r_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (_, r), (_, dr) = _qr_jvp(primals, tangents)
    return r, dr


@jax.custom_jvp
def svd(a: Array) -> tuple[Array, Array, Array]:
    u, s, vh = factor("svd", a)
    return u, s, vh


@svd.defjvp
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    u, s, vh = svd(*primals)
    da, v = _like(*tangents, u), _adjoint(vh)
    p = _dot(_inner(u, da), v)
    # Relative to the largest value, so that no square overflows.
    largest = lax.stop_gradient(s[..., :1, None])
    unit = _reciprocal(largest, largest > 0).astype(u.dtype)
    across = s[..., None, :].astype(u.dtype) * unit
    down, relative = across.mT, p * unit
    gaps = _reciprocal((across + down) * (across - down), ~_identity(p))
    inverse = _reciprocal(s, s != 0)[..., None, :].astype(u.dtype)
    phases = jnp.where(_identity(p), (p - _adjoint(p)) / 2 * inverse, 0)
    turn_u = gaps * (relative * across + down * _adjoint(relative)) + phases
    turn_v = gaps * (down * relative + _adjoint(relative) * across)
    du = _dot(u, turn_u - p * inverse) + _dot(da, v * inverse)
    return (u, s, vh), (du, _diagonal(p).real, _adjoint(_dot(v, turn_v)))


@jax.custom_jvp
def singular_values(a: Array) -> Array:
    return factor("s", a)[0]


@singular_values.defjvp
def _singular_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (_, s, _), (_, ds, _) = _svd_jvp(primals, tangents)
    return s, ds


def _kept(s: Array, rcond: Array) -> Array:
    return (s > 0) & (s >= rcond * s[0])


def _squared_norms(x: Array) -> Array:
    return (x * x.conj()).real.sum(0)


def _project(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """R, `Q^H b`, and the squared length of what each column of `b` has outside Q's range."""
    q, r = factor("qr", a)
    b = _like(b, q)
    inside = _inner(q, b)
    return r, inside, _squared_norms(b - _dot(q, inside))


def _project_alongside(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The same with no Q, for one column. Among several, one's NaN would spread to the next."""
    (both,) = factor("r", a, b)
    return both[:-1, :-1], both[:-1, -1:], _squared_norms(both[-1:, -1:])


_project_column = custom_vmap(_project_alongside)


@_project_column.def_vmap
def _project_columns(_: int, batched: list[bool], a: Array, b: Array) -> tuple[Any, Any]:
    """A shared `a` is factored once."""
    a_axis, b_axis = (0 if is_batched else None for is_batched in batched)
    project = jax.vmap(_project_alongside if batched[0] else _project, (a_axis, b_axis), (a_axis, 0, 0))
    return project(a, b), (batched[0], True, True)


def lstsq(a: Array, b: Array, rcond: Array) -> tuple[Array, Array, Array, Array]:
    """`b` is a matrix."""
    x, squares, s = _solve(*vary_alike([a, b, rcond]))
    return x, squares, _kept(s, rcond).sum(), s


@jax.custom_jvp
def _solve(a: Array, b: Array, rcond: Array) -> tuple[Array, Array, Array]:
    r, inside, outside = (_project_column if b.shape[1] == 1 else _project)(a, b)
    u, s, vh = factor("basis", r)
    kept, c = _kept(s, rcond), _dot(_adjoint(u), inside)
    inverse = _reciprocal(s, kept)[:, None].astype(a.dtype)
    x = _dot(_adjoint(vh), inverse * c)
    # A step of refinement restores the digits of x's small entries, where the columns differ in scale.
    x += _dot(_adjoint(vh), inverse * _dot(_adjoint(u), inside - _dot(r, x)))
    return x, outside + _squared_norms(jnp.where(kept[:, None], 0, c)), s


@_solve.defjvp
def _solve_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """In the basis of the singular vectors, where x is V y. Equal singular values do it no harm."""
    u, s, vh = svd(primals[0])
    b, da, db = (_like(x, u) for x in (primals[1], *tangents[:2]))
    v, kept = _adjoint(vh), _kept(s, primals[2])
    values, inverse = (x[:, None].astype(u.dtype) for x in (s, _reciprocal(s, kept)))
    c = _inner(u, b)
    y = inverse * c
    x = _dot(v, y)
    residual = b - _dot(u, jnp.where(kept[:, None], c, 0))

    p = _dot(_inner(u, da), v)
    # How the kept vectors, by row, turn towards the dropped ones, by column.
    crossing = kept[:, None] & ~kept[None, :]
    ratio = jnp.where(crossing, inverse * values.T, 0)
    turn = jnp.where(crossing, (p + ratio * _adjoint(p)) / (1 - ratio * ratio), 0)
    from_residual = _dot(vh, _inner(da, residual)) + _dot(ratio * turn, c)
    dy = inverse * (_inner(u, db) - _dot(p, y) + inverse * from_residual) + _dot(_adjoint(turn), inverse * y)
    dx = _dot(v, dy)
    unexplained = jnp.where(kept[:, None], 0, values * c)  # V^H A^H times the residual.
    dsquares = 2 * ((residual.conj() * (db - _dot(da, x))).sum(0) - (unexplained.conj() * dy).sum(0)).real
    return (x, _squared_norms(residual), s), (dx, dsquares, _diagonal(p).real)
