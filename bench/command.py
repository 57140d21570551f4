"""What the benchmarks' command lines have in common."""

import argparse
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from bench.draw import draw_shapes
from bench.results import Results, Row
from bench.shapes import SHAPES_FILE, Shape, read_shapes
from bench.timing import DEFAULT_JOBS


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def parse_shapes(description: str | None, default: Sequence[str] = ()) -> tuple[argparse.Namespace, list[Shape]]:
    """Parses the command line of a benchmark over the table of shapes."""
    parser = make_parser(description)
    parser.add_argument("--only", nargs="+", default=default, metavar="GROUP_OR_NAME")
    parser.add_argument("--shapes", type=Path, default=SHAPES_FILE, metavar="FILE", help="another table of shapes")
    parser.add_argument(
        "--draw", type=int, nargs="+", default=[], metavar="SEED", help="draw 48 shapes with each seed instead"
    )
    parser.add_argument("--jobs", type=int, default=DEFAULT_JOBS, help="shapes to compile at once, before any timing")
    args = parser.parse_args()
    if args.draw:
        drawn = [shape for seed in args.draw for shape in draw_shapes(seed)]
        return args, [shape for shape in drawn if not args.only or {shape.group, shape.name} & set(args.only)]
    try:
        return args, read_shapes(args.shapes, args.only)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def configure_jax() -> None:
    """Call before anything starts a back end."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves PyTorch room on the GPU.
    jax.config.update("jax_enable_x64", True)


def device_name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return str(device.device_kind)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def publish(rows: Iterable[Row], path: Path | None) -> int:
    """Prints and saves the rows, and returns the exit status."""
    return Results(device_name(), jax.__version__).collect(rows, path)
