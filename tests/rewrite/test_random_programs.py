"""Seeded random programs that mix transforms, with sk.dot_general and with rewrite, against lax.dot_general.

`python tests/rewrite/test_random_programs.py 0 2000` runs many more, with `tests` on PYTHONPATH.
"""

import functools
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KERNELS, assert_close, count_calls, integers, slow_after
from jax import lax
from jax.experimental import checkify

import jax_splitk as sk

CONFIGS = (None, KERNELS, KERNELS, sk.Config(batch_invariant=True), sk.Config(slices=2, fallback=False))
EPILOGUES = (lambda y: 2 * y.T + np.arange(y.size, dtype=y.dtype).reshape(y.T.shape), lambda y: jax.nn.relu(y + 1))


def draw_product(rng):
    """A function of the dot to use and of two operands, and their shapes."""
    labels = iter(range(8))
    batch, summed, *free = ([next(labels) for _ in range(rng.choice((0, 1, 1, 2)))] for _ in range(4))
    sizes = [rng.choice((1, 2, 2, 3)) for _ in range(8)]
    if summed:
        sizes[summed[0]] = rng.choice((1, 3, 70))
    orders = [rng.sample(batch + summed + own, len(batch + summed + own)) for own in free]
    numbers = tuple(tuple(tuple(map(order.index, group)) for order in orders) for group in (summed, batch))
    shapes = [tuple(sizes[label] for label in order) for order in orders]
    transposed, twice = rng.random() < 0.4, rng.random() < 0.15
    after = rng.choice((lambda y: y, jnp.transpose, lambda y: y * y, lambda y: y.T + y.sum(), *EPILOGUES))

    def product(dot, a, b):
        y = dot(a.T if transposed else a, b, numbers)
        if twice:
            axes = tuple(range(y.ndim // 2))
            y = dot(y, y, ((axes, axes), ((), ())))
        return after(y)

    return product, (shapes[0][::-1] if transposed else shapes[0], shapes[1])


# Each transform takes a function of two arrays, and gives another of the same two.


def stacked(x, axis=0):
    return jnp.stack([x, 1 - x], min(axis, x.ndim))


def vmap(f, rng):
    axes = rng.choice([(0, None), (None, 0), (0, 0), (1, None), (None, 2), (2, 1)])

    def mapped(*args):
        places = [axis if axis is None else min(axis, x.ndim) for x, axis in zip(args, axes, strict=True)]
        return jax.vmap(f, places)(*(x if at is None else stacked(x, at) for x, at in zip(args, places, strict=True)))

    return mapped


def vjp(f, rng):
    side = rng.randrange(2)

    def pulled_back(a, b):
        y, pull = jax.vjp(f, a, b)
        return pull(1 + jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 3)[side] + y.sum()

    return pulled_back


def custom_jvp(f, rng):
    g = jax.custom_jvp(lambda a, b: f(a, b))
    g.defjvp(lambda x, t: (g(*x), 2 * jax.jvp(f, x, t)[1]))
    return g


def custom_vjp(f, rng):
    g = jax.custom_vjp(lambda a, b: f(a, b))
    g.defvjp(lambda *x: (f(*x), x), lambda x, t: jax.vjp(f, *x)[1](2 * t))
    return g


def checkpoint(f, rng):
    return jax.checkpoint(f, policy=rng.choice((None, sk.dots_saveable, jax.checkpoint_policies.dots_saveable)))


def shard_map(f, rng):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), (f"axis{rng.randrange(10**6)}",))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


TRANSFORMS = {
    "jit": lambda f, rng: jax.jit(f),
    "vmap": vmap,
    "vjp": vjp,
    "jvp": lambda f, rng: lambda a, b: sum(jax.jvp(f, (a, b), (1 - a, b))),
    "linearize": lambda f, rng: lambda a, b: jax.linearize(f, a, b)[1](1 - a, b),
    "scan": lambda f, rng: lambda a, b: lax.scan(lambda b, a: (-b, f(a, b)), b, stacked(a))[1],
    "while": lambda f, rng: (
        lambda a, b: lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, x[1] + f(a, b)), (0, f(a, b)))[1]
    ),
    "cond": lambda f, rng: lambda a, b: lax.cond(a.sum() > 0, f, lambda a, b: f(1 - a, b), a, b),
    "checkpoint": checkpoint,
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "sequential_vmap": lambda f, rng: jax.custom_batching.sequential_vmap(f),
    "checkify": lambda f, rng: lambda a, b: checkify.checkify(f, checkify.float_checks)(a, b)[1],
    "shard_map": shard_map,
}


def check(seed):
    """Returns whether JAX takes the program at all."""
    rng = random.Random(seed)
    product, shapes = draw_product(rng)
    names = rng.choices(list(TRANSFORMS), [3 if name in ("vmap", "vjp") else 1 for name in TRANSFORMS], k=4)
    names, config = names[: rng.randint(1, 4)], rng.choice(CONFIGS)
    args = [integers(*shape, seed=side) / 2 for side, shape in enumerate(shapes)]

    def program(dot, rewrite_at=None):
        f, choices = functools.partial(product, dot), random.Random(seed)
        for depth, name in enumerate([*names, None]):
            f = sk.rewrite(f, config) if depth == rewrite_at else f
            f = TRANSFORMS[name](f, choices) if name else f
        return f

    try:
        expected = np.asarray(jax.jit(program(lax.dot_general))(*args))
    except Exception:  # Such as the reverse derivative of a while loop.
        return False
    with_dots = "stablehlo.dot_general" in jax.jit(program(lax.dot_general)).lower(*args).as_text()
    direct = functools.partial(sk.dot_general, config=config)
    for ours in (program(direct), program(lax.dot_general, rng.randint(0, len(names)))):
        lowered = jax.jit(ours).lower(*args)
        if config is not None:
            text = lowered.as_text()
            assert ("stablehlo.dot_general" in text, count_calls(text) > 0) == (False, with_dots), names
        assert_close(lowered.compile()(*args), expected, 1e-5)
    return True


def check_all(seeds):
    taken = 0
    with jax.default_matmul_precision("highest"):
        for seed in seeds:
            try:
                taken += check(seed)
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    return taken


@pytest.mark.parametrize("first", slow_after(1, range(0, 30, 10)))
def test_random_programs(first):
    assert check_all(range(first, first + 10)) >= 6


if __name__ == "__main__":
    print(check_all(range(*map(int, sys.argv[1:]))), "programs agree")
