"""Prints a benchmark's JSON results as Markdown: the means of each group, then every shape."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench.results import Results


def table(columns: dict[str, Sequence[str]], text_columns: int) -> str:
    """Leaves out empty columns, and aligns all but the first `text_columns` to the right."""
    kept = [
        [title, "---" if i < text_columns else "---:", *cells]
        for i, (title, cells) in enumerate(columns.items())
        if any(cells)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*kept, strict=True))


def cells(values: Sequence[float | None], form: str) -> list[str]:
    return ["" if value is None else form.format(value) for value in values]


def summary_table(results: Results) -> str:
    summaries = results.summaries()
    columns: dict[str, Sequence[str]] = {
        "Group": [f"`{s.group}`" for s in summaries],
        "Shapes": [str(s.shapes) for s in summaries],
        "Speed over `jnp.dot`": cells([s.over_xla for s in summaries], "{:.2f}x"),
        "Worst shape": cells([s.worst_over_xla for s in summaries], "{:.2f}x"),
        "Over the better of XLA and cuBLAS": cells([s.over_best_peer for s in summaries], "{:.2f}x"),
        "Time over the floor": cells([s.time_over_floor for s in summaries], "{:.2f}"),
    }
    return table(columns, text_columns=1)


def shape_table(results: Results) -> str:
    rows = results.rows
    columns: dict[str, Sequence[str]] = {
        "Group": [row.group for row in rows],
        "Name": [f"`{row.name}`" for row in rows],
        "[Batch x] M x N x K": [row.shape for row in rows],
        "Floor, µs": cells([row.floor for row in rows], "{:.1f}"),
        "cuBLAS, µs": cells([row.cublas for row in rows], "{:.1f}"),
        "`jnp.dot`, µs": cells([row.xla for row in rows], "{:.1f}"),
        "jax_splitk, µs": cells([row.ours for row in rows], "{:.1f}"),
        "Speed": cells([row.speedup for row in rows], "{:.2f}x"),
        "Note": [row.marks.replace("FELL_BACK", "runs in XLA") for row in rows],
    }
    return table(columns, text_columns=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = Results.load(parser.parse_args().results)
    print(f"{results.device}, jax {results.jax_version}", summary_table(results), shape_table(results), sep="\n\n")


if __name__ == "__main__":
    main()
