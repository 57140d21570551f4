"""The benchmarks at tiny sizes: they must run, and must notice a wrong result."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_splitk as sk
from bench import chain, chart, contest, examples, tables, tall
from bench.results import Results, Row
from bench.shapes import read_shapes
from bench.timing import chained

SHORT_CHAIN = contest.Method(calls=3, sets=2, repeats=1)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def shrunk(name):
    (shape,) = read_shapes(only=[name])
    return dataclasses.replace(shape, batch=min(shape.batch, 3), m=min(shape.m, 9), n=min(shape.n, 9), k=300)


@pytest.mark.parametrize("name", ["kv_einsum_n64", "batched12_f64", "xxt128", "down_proj_i8i8", "shared_left"])
def test_a_contest_times_and_checks(name):
    row = contest.Contest(shrunk(name), SHORT_CHAIN, sk.Config(fallback=False)).run()
    assert row.ours > 0 and row.xla > 0
    assert row.xla_error < 1e-2
    assert not row.marks


def test_a_wrong_result_and_a_fallback_are_marked(monkeypatch, tmp_path):
    monkeypatch.setattr(sk, "dot_general", lambda *args, config, **kwargs: 1.001 * lax.dot_general(*args, **kwargs))
    row = contest.Contest(shrunk("block8"), SHORT_CHAIN).run()
    assert row.marks == "FELL_BACK WRONG"
    assert Results("device", "1").collect([row], tmp_path / "results.json") == 1
    assert Results.load(tmp_path / "results.json").rows == [row]


def test_a_chain_makes_every_call():
    sets = [(jnp.full((2, 2), 1.0), jnp.eye(2)), (jnp.full((2, 2), 10.0), jnp.eye(2))]
    assert jax.jit(chained(operator.matmul, calls=5))(sets) == 23


def test_the_decode_chain_agrees_with_jnp():
    assert not chain.measure("gelu", rows=4, width=64, layers=3).wrong


def test_an_unknown_shape_is_named():
    with pytest.raises(ValueError, match="no group or shape named decoed"):
        read_shapes(only=["gram", "decoed"])


def test_tables_and_chart_show_geometric_means():
    row = functools.partial(Row, "gram", shape="8 x 8 x 64", ours=1.0, cublas=2.0)
    results = Results("device", "1", [row("first", xla=2.0), row("second", xla=8.0)])
    assert "| `gram` | 2 | 4.00x | 2.00x | 2.00x |" in tables.summary_table(results)
    assert "Floor" not in tables.shape_table(results)
    assert chart.draw(results).axes[0].patches[0].get_width() == pytest.approx(4)


def test_programs_on_tall_matrices_agree_with_jax():
    programs = [*tall.statistics(1000)][::4] + [*tall.factorisations(1000)][::5]
    assert [row.wrong for row in examples.measure(programs, repeats=1)] == [False] * 5
