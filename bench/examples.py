"""Times programs from examples/, with jax_splitk and without. Training needs Flax and Optax."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_splitk as sk
from bench import command, contest
from bench.results import Row
from bench.timing import compile_ahead, time_in_turns
from examples import decode_int8, ensemble, experts


@dataclasses.dataclass(frozen=True)
class Example:
    """Two functions that take `arguments` and return arrays, whose first ones agree but for their signs."""

    name: str
    shape: str
    plain: Callable[..., Any]
    ours: Callable[..., Any]
    arguments: tuple[Any, ...]
    tolerance: float
    group: str = "examples"


def training(shrink: int) -> Iterator[Example]:
    if not all(map(importlib.util.find_spec, ("flax", "optax"))):
        print("Leaving out train_mlp, which needs flax and optax", file=sys.stderr)
        return
    from flax import nnx

    from examples import train_mlp

    rows = 100_000 // shrink
    model, optimizer, x, y = train_mlp.make_problem(rows, 64)
    # nnx.jit walks the model in Python on every call, which takes longer than the step does.
    graph, state = nnx.split((model, optimizer))
    leaves, tree = jax.tree.flatten(state)

    def step(leaves: list[jax.Array], x: jax.Array, y: jax.Array) -> list[jax.Array]:
        model, optimizer = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
        loss = train_mlp.train_step(model, optimizer, x, y)
        # Adam's moments hold the gradients, so they show a wrong one.
        moments = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(optimizer) if leaf.ndim])
        return [moments, loss, *jax.tree.leaves(model)]

    yield Example("train_mlp", f"{rows} rows, 64 wide, f32", step, sk.rewrite(step), (leaves, x, y), 1e-2)


def decoding(shrink: int) -> Iterator[Example]:
    width, hidden = 4096 // shrink, 14336
    plain, ours = (functools.partial(decode_int8.decode, f) for f in (decode_int8.plain_block, decode_int8.fused_block))
    arguments = decode_int8.make_problem(8, width, hidden, depth=4)
    yield Example("decode_int8", f"8 tokens, 4 blocks of {width} x {hidden}", plain, ours, arguments, 2e-2)


def ensembles(shrink: int) -> Iterator[Example]:
    rows = 100_000 // shrink
    plain, ours = (functools.partial(ensemble.fit_all, matmul) for matmul in (jnp.matmul, sk.matmul))
    arguments = jax.jit(ensemble.make_data, static_argnums=(0, 1, 2))(32, rows, 16)
    yield Example("ensemble", f"32 members, {rows} x 16 f32", plain, ours, arguments, 1e-4)


def expert_layers(shrink: int) -> Iterator[Example]:
    def step(ragged_dot: Callable[..., jax.Array]) -> Callable[..., list[jax.Array]]:
        return lambda weights, x: list(experts.step(ragged_dot, weights, x, top=4).values())

    arguments = experts.make_problem(tokens=1024, width=2048 // shrink, hidden=768 // shrink, experts=32)
    shape = f"1024 tokens, 4 of 32 experts, {2048 // shrink} wide"
    yield Example("experts", shape, step(jax.lax.ragged_dot), step(sk.ragged_dot), arguments, 2e-2)


def measure(examples: list[Example], repeats: int) -> Iterator[Row]:
    lowered = [jax.jit(f).lower(*example.arguments) for example in examples for f in (example.plain, example.ours)]
    compiled = compile_ahead(jax.stages.Lowered.compile, lowered)
    for index, example in enumerate(examples):
        xla, ours = (functools.partial(first_result, f, example.arguments) for f in compiled[2 * index : 2 * index + 2])
        times = time_in_turns({"xla": xla, "ours": ours}, repeats)
        yield Row(
            group=example.group,
            name=example.name,
            shape=example.shape,
            ours=times["ours"],
            xla=times["xla"],
            fell_back=contest.falls_back(lowered[2 * index + 1]),
            wrong=not contest.relative_error(abs(ours()), np.asarray(abs(xla()), np.float64)) <= example.tolerance,
        )


def first_result(function: Callable[..., Any], arguments: tuple[Any, ...]) -> jax.Array:
    results = function(*arguments)
    first: jax.Array = results[0] if isinstance(results, list | tuple) else results
    return first


def run(description: str | None, makers: Iterable[Callable[[int], Iterator[Example]]]) -> int:
    """The command line of a benchmark of whole programs."""
    parser = command.make_parser(description)
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR", help="divide the problems' sizes by this")
    parser.add_argument("--repeats", type=int, default=20, help="calls in each timed round")
    args = parser.parse_args()
    command.configure_jax()
    examples = [example for make in makers for example in make(args.shrink)]
    return command.publish(measure(examples, args.repeats), args.json)


if __name__ == "__main__":
    sys.exit(run(__doc__, (training, decoding, ensembles, expert_layers)))
