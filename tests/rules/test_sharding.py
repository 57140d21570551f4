"""Products across four CPU devices: the same values as plain JAX, on the kernels, with no more collectives."""

import functools
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    I8,
    KERNELS,
    LONG,
    assert_close,
    assert_equal,
    count_calls,
    integers,
    output_of,
    start_python,
)
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_splitk as sk

DEVICES = np.array(jax.devices("cpu")[:4])
AUTO, EXPLICIT, MIXED = (
    Mesh(DEVICES.reshape(2, 2), ("x", "y"), axis_types=types)
    for types in [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)]
)
MESHES = pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
XY = ("x", "y")
A, B, BIAS = integers(8, 256), integers(256, 12), integers(12)
matmul = functools.partial(sk.matmul, config=KERNELS)


def fused(a, b, bias, out_sharding=None, config=KERNELS):
    return sk.gemm(a, b, alpha=2.0, bias=bias, activation="relu", out_sharding=out_sharding, config=config)


def plain(a, b, bias, out_sharding=None):
    return jax.nn.relu(2 * jnp.matmul(a, b, out_sharding=out_sharding) + bias)


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def collectives(text):
    return len(re.findall(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\(", text))


def compare(ours, theirs, mesh, arrays, specs, *, in_context=True):
    """Returns our compiled program's text."""
    args = place(mesh, arrays, specs)
    with jax.set_mesh(mesh if in_context else None):
        programs = [jax.jit(function).lower(*args).compile() for function in (ours, theirs)]
        results = [program(*args) for program in programs]
    assert_close(*results, 0)
    assert jax.tree.map(jax.typeof, results[0]) == jax.tree.map(jax.typeof, results[1]) or mesh.auto_axes
    text, expected = (program.as_text() for program in programs)
    assert 'custom_call_target="jax_splitk' in text
    assert " dot(" not in text
    assert collectives(text) <= collectives(expected)
    return text


def gradient(function):
    return jax.grad(lambda *args: function(*args).sum(), (0, 1, 2))


# The specs of a, b, bias, and of the result where an explicit mesh needs it.
SPLITS = {
    "M": (P(XY), P(), P(), None),
    "N": (P(), P(None, "y"), P("y"), None),
    "M and N": (P("x"), P(None, "y"), P("y"), None),
    "K": (P(None, XY), P(XY), P(), P()),
    "M and K": (P("x", "y"), P("y"), P(), P("x")),
    "K, scattered": (P(None, "x"), P("x"), P(), P("x")),
    "weights": (P("x"), P("x"), P(), None),
}


@MESHES
@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("transform", [lambda f: f, gradient], ids=["forward", "gradient"])
def test_splits(mesh, split, transform):
    *specs, out = split
    ours, theirs = (functools.partial(f, out_sharding=out if mesh is EXPLICIT else None) for f in (fused, plain))
    compare(transform(ours), transform(theirs), mesh, (A, B, BIAS), specs)


@MESHES
def test_k_sharded_in_one_operand(mesh):
    compare(fused, plain, mesh, (A, B, BIAS), (P(None, "x"), P(), P()))
    compare(fused, plain, mesh, (A, B, BIAS), (P(), P(XY), P()))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT, MIXED], ids=["auto", "explicit", "mixed"])
def test_several_summed_axes(mesh):
    out = None if mesh is AUTO else P()
    ours, theirs = (
        functools.partial(einsum, "mlk,kln->nm", out_sharding=out)
        for einsum in (functools.partial(sk.einsum, config=KERNELS), jnp.einsum)
    )
    compare(ours, theirs, mesh, (integers(3, 4, 16), integers(16, 4, 5)), (P(None, "y", "x"), P("x", "y")))


@MESHES
def test_the_batch(mesh):
    out = {"out_sharding": P()} if mesh is EXPLICIT else {}
    ours, theirs = (jax.vmap(functools.partial(f, **out), (0, 0, None)) for f in (fused, plain))
    args, specs = (integers(4, 8, 256), integers(4, 256, 12), BIAS), (P("x", None, "y"), P("x", "y"), P())
    compare(ours, theirs, mesh, args, specs)
    compare(gradient(ours), gradient(theirs), mesh, args, specs)
    assert collectives(compare(matmul, jnp.matmul, mesh, args[:2], (P(XY), P(XY)))) == 0


@MESHES
def test_a_sharded_k_reduces_in_the_accumulator_and_adds_the_bias_once(mesh):
    def function(a, b, bias, dtype):
        return sk.gemm(a, b, bias=bias, preferred_element_type=dtype, out_sharding=out, config=KERNELS)

    out, specs = P() if mesh is EXPLICIT else None, (P(None, XY), P(XY), P())
    a, b, bias = np.ones((4, 1024), BF16), np.ones((1024, 8), BF16), np.ones(8, BF16)
    with jax.set_mesh(mesh):
        assert_equal(function(*place(mesh, (a, b, bias), specs), F32), np.full((4, 8), 1025))
        a[:, 0], a[:, 512:] = 2, -1  # One shard's sum is 257, which bf16 cannot hold.
        assert_equal(function(*place(mesh, (a, b, bias), specs), BF16), np.full((4, 8), 2))
        assert_equal(function(*place(mesh, (a.astype(I8), b.astype(I8), bias), specs), F32), np.full((4, 8), 2))


@MESHES
def test_a_gram_matrix_of_sharded_rows(mesh):
    out = {"out_sharding": P()} if mesh is EXPLICIT else {}
    ours, theirs = (lambda x, f=f: f(x.T, x, **out) for f in (sk.matmul, jnp.matmul))
    text = compare(ours, theirs, mesh, [integers(4 * LONG, 6)], [P(XY)])
    assert "symmetric = true" in text
    assert not re.search(r" (transpose|copy)\(", text)


@MESHES
def test_a_block_of_a_gram_matrix_is_not_symmetric(mesh):
    out = {"out_sharding": P("x", "y")} if mesh is EXPLICIT else {}
    with jax.set_mesh(mesh):
        function = jax.jit(lambda x: matmul(x.T, x, **out), out_shardings=P("x", "y"))
        assert_equal(function(jax.device_put(B, P())), B.T @ B)


@pytest.mark.parametrize("k", [255, 253, 2])
@pytest.mark.parametrize("specs", [(P(None, XY), P(XY)), (P("x", "y"), P("y"))])
def test_sizes_that_do_not_divide_evenly(k, specs):
    def uneven(matmul, a, b):
        return matmul(*lax.with_sharding_constraint((a[:7, :k] + 1, b[:k] + 1), specs))

    compare(functools.partial(uneven, matmul), functools.partial(uneven, jnp.matmul), AUTO, (A, B), (P(), P()))


@pytest.mark.parametrize(
    ("mesh", "specs"),
    [
        (AUTO, (P("x", "y"), P("y"))),
        (EXPLICIT, (P("x"), P(None, "y"))),
        (MIXED, (P("x", "y"), P("y"))),
        (Mesh(DEVICES[[2, 0, 3, 1]].reshape(2, 2), XY), (P("x", "y"), P("y"))),
        (Mesh(DEVICES[2:], ("x",)), (P(None, "x"), P("x"))),
        (Mesh(DEVICES[:1], ("x",), axis_types=(AxisType.Explicit,)), (P("x"), P())),
    ],
    ids=["auto", "explicit", "mixed", "permuted", "part", "one device"],
)
def test_other_meshes_and_no_context(mesh, specs):
    compare(matmul, jnp.matmul, mesh, (A, B), specs, in_context=False)
    compare(matmul, jnp.matmul, mesh, (A, B), specs)
    assert_equal(matmul(*place(mesh, (A, B), specs)), A @ B)


def test_operands_that_carry_no_mesh():
    def function(a, b):
        return matmul(
            *(lax.with_sharding_constraint(x, NamedSharding(AUTO, s)) for x, s in ((a, P(None, "x")), (b, P("x"))))
        )

    assert_equal(jax.jit(function)(A, B), A @ B)


def test_an_ambiguous_sharding_raises_as_in_jax():
    with jax.set_mesh(EXPLICIT):
        for function in (sk.matmul, sk.gemm):
            with pytest.raises(Exception, match="ambiguous"):
                function(*place(EXPLICIT, (A, B), (P(None, "x"), P("x"))))


def test_trans_out_shards_the_transposed_result():
    with jax.set_mesh(EXPLICIT):
        a, b = place(EXPLICIT, (A, B), (P("x"), P()))
        assert sk.gemm(a, b, trans_out=True, config=KERNELS).sharding.spec == P(None, "x")
        result = sk.gemm(a, b, trans_out=True, out_sharding=P("y"), config=KERNELS)
    assert result.sharding.spec == P("y", None)
    assert_equal(result, (A @ B).T)


def test_unreduced_results_go_to_xla():
    with jax.set_mesh(EXPLICIT):
        args, out = place(EXPLICIT, (A, B), (P(None, "x"), P("x"))), P(unreduced={"x"})
        for function in (sk.matmul, sk.gemm):
            assert_equal(jax.jit(lambda a, b, f=function: jax.reshard(f(a, b, out_sharding=out), P()))(*args), A @ B)
            with pytest.raises(ValueError, match="unreduced"):
                function(*args, out_sharding=out, config=KERNELS)


@MESHES
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(mesh, check_vma):
    def mapped(function):
        def per_device(a, b, bias):
            return lax.psum(function(a, b, bias), "y")

        return jax.shard_map(per_device, in_specs=specs, out_specs=P("x"), check_vma=check_vma)

    specs = (P("x", "y"), P("y"), P())
    for ours in (mapped(fused), sk.rewrite(mapped(plain), config=KERNELS), mapped(sk.rewrite(plain, config=KERNELS))):
        compare(gradient(ours), gradient(mapped(plain)), mesh, (A, B, BIAS), specs)
    with jax.set_mesh(mesh):
        args = place(mesh, (A, B, BIAS), specs)
        assert_equal(mapped(fused)(*args), jax.jit(mapped(plain))(*args))


@MESHES
def test_shard_map_over_some_axes(mesh):
    def mapped(function):
        return jax.shard_map(function, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})

    a, b = integers(8, LONG), integers(LONG, 12)
    with jax.set_mesh(mesh):
        args = place(mesh, (a, b), (P("x"), P(None, "y")))
        ours, default, theirs = (jax.jit(mapped(f)).lower(*args) for f in (matmul, sk.matmul, jnp.matmul))
        assert count_calls(ours.as_text()) == 1
        assert collectives(default.compile().as_text()) <= collectives(theirs.compile().as_text())
        assert_equal((ours.compile()(*args), default.compile()(*args)), (a @ b,) * 2)


@MESHES
def test_partials_and_reduce(mesh):
    def function(a, b, bias):
        return sk.reduce(sk.partials(a, b, slices=3), bias=bias)

    with jax.set_mesh(mesh):
        args = place(mesh, (A, B, BIAS), (P("x"), P(None, "y"), P("y")))
        assert_equal(jax.jit(function)(*args), A @ B + BIAS)
        assert_equal(jax.jit(gradient(function))(*args), jax.jit(gradient(lambda a, b, bias: a @ b + bias))(*args))
        # The slices are those of the whole of K, however it is sharded.
        sliced = sk.partials(*place(mesh, (A, B), (P(None, "x"), P())), slices=2)
        assert_equal(sliced, np.stack([A[:, :128] @ B[:128], A[:, 128:] @ B[128:]]))
        assert_equal(sk.reduce(jax.device_put(sliced, P("x")), bias=args[2]), A @ B + BIAS)


@pytest.mark.slow
def test_the_compilation_cache_tells_products_apart(tmp_path):
    code = """
        import sys, jax, numpy as np, jax_splitk as sk
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        jax.config.update("jax_num_cpu_devices", 4)
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
        a = -np.ones((8, 256), "f")
        sharded = jax.device_put(a, NamedSharding(Mesh(jax.devices(), ("x",)), P("x")))
        results = []
        for activation in (None, "relu"):
            function = jax.jit(lambda a: sk.gemm(a, -a.T, activation=activation, config=sk.Config(fallback=False)))
            results += [np.asarray(function(x))[0, 0] for x in (a, sharded)]
        print(*results, sum(hits))
    """
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "true",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for hits in (0, 4):
        assert output_of(start_python(code, **environment)) == [f"-256.0 -256.0 0.0 0.0 {hits}"]


def test_two_processes():
    code = """
        import sys, jax, numpy as np
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        import jax_splitk as sk

        jax.config.update("jax_num_cpu_devices", 2)
        _, address, rank = sys.argv
        jax.distributed.initialize(
            address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        config = sk.Config(slices=2)
        a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype("f") for shape in ((8, 512), (512, 6)))
        for kind, out in ((AxisType.Auto, None), (AxisType.Explicit, P("y"))):
            mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
            with jax.set_mesh(mesh):
                args = [
                    jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
                    for x, spec in ((a, P("y", "x")), (b, P("x")))
                ]
                function = lambda a, b: sk.gemm(a, b, bias=np.ones(6, "f"), out_sharding=out, config=config)
                program = jax.jit(function).lower(*args).compile()
                assert "jax_splitk_gemm" in program.as_text() and "all-gather" not in program.as_text()
                for shard in program(*args).addressable_shards:
                    np.testing.assert_array_equal(shard.data, (a @ b + 1)[shard.index])
        print(jax.process_count(), jax.device_count())
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    assert output_of(*(start_python(code, address, rank, **environment) for rank in range(2))) == ["2 4"] * 2
