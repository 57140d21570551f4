"""Times Config(batch_invariant=True) beside the ordinary jnp.dot, on bf16 weights, from 1 row to 4096."""

import sys

import jax_splitk as sk
from bench import command, contest
from bench.shapes import Shape

WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 1024)]  # K and N.
ROWS = [1, 8, 32, 128, 512, 4096]


def main() -> int:
    parser = command.make_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, metavar="M")
    args = parser.parse_args()
    command.configure_jax()
    pytorch = contest.load_pytorch()
    shapes = [
        Shape("invariant", f"{k}x{n}_m{m}", 1, m, n, k, "NN", "bf16", "bf16", "bf16")
        for k, n in WEIGHTS
        for m in args.rows
    ]
    rows = contest.measure(shapes, contest.default_method(), config=sk.Config(batch_invariant=True), pytorch=pytorch)
    return command.publish(rows, args.json)


if __name__ == "__main__":
    sys.exit(main())
