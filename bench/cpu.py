"""Times jax_splitk.dot_general on the CPU beside XLA's dot. By default it runs the precise and gram groups."""

import sys

import jax

from bench import command, contest


def main() -> int:
    args, shapes = command.parse_shapes(__doc__, default=["precise", "gram"])
    command.configure_jax()
    jax.config.update("jax_platforms", "cpu")
    return command.publish(contest.measure(shapes, contest.cpu_method, jobs=args.jobs), args.json)


if __name__ == "__main__":
    sys.exit(main())
