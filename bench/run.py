"""Times jax_splitk.dot_general on a GPU beside XLA's dot, cuBLAS and the floor.

A time is the wall clock of a jitted chain of serialised calls on operands that are cold in L2, over the number of
calls. cuBLAS needs PyTorch, and the floor needs nvcc. FELL_BACK marks a shape that the default config hands to XLA.
WRONG marks an error against float64 of more than twice XLA's, and makes the exit status 1.
"""

import sys

import jax

from bench import command, contest, floor


def main() -> int | str:
    args, shapes = command.parse_shapes(__doc__)
    command.configure_jax()
    pytorch = contest.load_pytorch()
    if jax.default_backend() != "gpu":
        return "JAX sees no GPU. For the CPU, run `python -m bench.cpu`."
    if pytorch is None:
        print("There is no PyTorch with CUDA, so cuBLAS is left out.", file=sys.stderr)
    rows = contest.measure(shapes, contest.gpu_method, reader=floor.build_reader(), pytorch=pytorch, jobs=args.jobs)
    return command.publish(rows, args.json)


if __name__ == "__main__":
    sys.exit(main())
