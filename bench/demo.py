"""Multiplies a few real shapes under jit and vmap, on the GPU if there is one, and compares with jnp.dot."""

import sys

import jax
import jax.numpy as jnp

import jax_splitk as sk
from bench import command, contest
from bench.shapes import DTYPE_NAMES, Shape, read_shapes

PURPOSES = {
    "xtx8": "Covariance of 8 features over 4 million rows",
    "mlp_dw_100k": "Weight gradient of a 64-wide layer on a batch of 100000",
    "batched12_f64": "Normal equations of 16 least-squares fits in float64",
    "kv_proj_m8": "Key projection of an LLM that decodes 8 tokens",
    "shared_router": "Expert router under vmap, with the weights shared by 32 requests",
}


def plan_of(shape: Shape) -> sk.Plan:
    specs = [jax.ShapeDtypeStruct(dims, jnp.dtype(DTYPE_NAMES[dtype])) for dims, dtype in shape.stored]
    return sk.plan(
        specs[0],
        specs[-1],
        trans_a=shape.layout[0] == "T",
        trans_b=shape.layout[1] == "T",
        precision=shape.precision,
        preferred_element_type=jnp.dtype(DTYPE_NAMES[shape.out]),
    )


def main() -> int:
    command.configure_jax()
    print(f"{command.device_name()}, jax {jax.__version__}. Errors are relative to float64.", flush=True)
    shapes = read_shapes(only=list(PURPOSES))
    rows = list(contest.measure(shapes, contest.default_method()))
    for shape, row in zip(shapes, rows, strict=True):
        print(f"\n{PURPOSES[shape.name]}: {shape}")
        print(f"  {plan_of(shape)}")
        print(f"  jnp.dot    {row.xla:10.1f} µs  error {row.xla_error:.0e}")
        print(f"  jax_splitk {row.ours:10.1f} µs  error {row.ours_error:.0e}  {row.speedup:.2f}x {row.marks}".rstrip())
    return int(any(row.wrong for row in rows))


if __name__ == "__main__":
    sys.exit(main())
