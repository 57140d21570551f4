"""Draws a benchmark's JSON results: for each group, a bar for the mean speed over jnp.dot and a dot for each shape."""

import argparse
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.results import Results, Row

CAPTIONS = {
    "gram": "x.T @ x",
    "precise": "f32 at highest precision, f64",
    "uneven": "Odd widths, K like 100000",
    "mixed": "int8, fp8 and mixed types",
    "decode": "LLM decode, aligned 16-bit",
    "gradient": "Aligned weight gradients",
    "vmap": "vmap with a shared operand",
    "large": "Large outputs, short K",
}
BAR, DOT, PEER, INK = "#a9cbee", "#14508c", "#d9730d", "#30343a"


def cublas_mean(rows: list[Row]) -> float | None:
    """cuBLAS's speed over jnp.dot, if it ran every one of the rows."""
    ratios = [row.xla / row.cublas for row in rows if row.cublas]
    return statistics.geometric_mean(ratios) if len(ratios) == len(rows) else None


def draw(results: Results) -> Figure:
    groups = results.groups()
    summaries = sorted(results.summaries(), key=lambda summary: summary.over_xla)
    figure = Figure(figsize=(8.5, 1.5 + 0.45 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    captions = [CAPTIONS.get(summary.group, summary.group) for summary in summaries]
    axes.barh(captions, [summary.over_xla for summary in summaries], 0.66, color=BAR, label="jax_splitk, mean")
    dots = [(row.speedup, y) for y, summary in enumerate(summaries) for row in groups[summary.group]]
    axes.plot(*zip(*dots, strict=True), "o", markersize=4, color=DOT, alpha=0.7, label="jax_splitk, one shape")
    peers = [(mean, y) for y, summary in enumerate(summaries) if (mean := cublas_mean(groups[summary.group]))]
    if peers:
        axes.plot(*zip(*peers, strict=True), "|", markersize=20, markeredgewidth=2, color=PEER, label="cuBLAS, mean")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="jnp.dot")

    means = axes.secondary_yaxis("right")
    means.set_yticks(range(len(summaries)), [f"{summary.over_xla:.2f}x" for summary in summaries], fontweight="bold")
    for side in (axes, means):
        side.spines[:].set_visible(False)
        side.tick_params(length=0)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", color="#e4e6ea")
    axes.set_axisbelow(True)
    figure.suptitle(f"Speed over jnp.dot ({results.device}, jax {results.jax_version})", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, markerscale=0.8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    # With a fixed salt and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "jax_splitk", "text.color": INK}):
        draw(Results.load(args.results)).savefig(args.out, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
