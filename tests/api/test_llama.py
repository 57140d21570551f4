"""The Llama example against Transformers' logits, and a whole model's bits at any batch size."""

import itertools
import json
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import BF16, F32, ON_GPU, assert_close, assert_same_bits, count_calls, slow_after

import jax_splitk as sk

llama = pytest.importorskip("examples.llama", reason="needs the extra `examples`", exc_type=ModuleNotFoundError)
from llama_checkpoints import BASE, CONFIGS, QUESTION, TOKENS, write  # noqa: E402

EXPECTED = np.load(Path(__file__).parents[1] / "fixtures" / "llama.npz")
INVARIANT = sk.rewrite(llama.forward, sk.Config(batch_invariant=True))
# Two layers of SmolLM2-135M, and of Qwen2.5-1.5B, with a shorter vocabulary.
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SMOL, QWEN = (BASE | dict(zip(SIZES, x, strict=True)) for x in ((576, 1536, 9, 3, 4096), (1536, 8960, 12, 2, 4096)))

downloads = pytest.mark.skipif(os.environ.get("JAX_SPLITK_DOWNLOAD") != "1", reason="needs JAX_SPLITK_DOWNLOAD=1")


def logits_after_each_token(function, model, prefill=8):
    """From the last of `prefill` tokens on, which are given at once. The others go through the cache."""
    step, given = jax.jit(function), iter(TOKENS[prefill:])

    def forced(*arguments):
        _, logits, cache = step(*arguments)
        return np.array([next(given, 0)]), logits, cache

    return np.stack([logits[0] for _, logits in llama.generate(forced, model, [TOKENS[:prefill]], len(TOKENS))])


def greedy(step, model, prompts, length, steps):
    """The logits, as [sequence, step, vocabulary]."""
    return np.stack([x for _, x in itertools.islice(llama.generate(step, model, prompts, length), steps)], 1)


def assert_invariant(model, prompt, length, sizes, steps):
    """The neighbours have other tokens and other lengths, so the prompt is padded differently in each batch."""
    step = jax.jit(INVARIANT, donate_argnums=1)
    rng, alone = np.random.default_rng(0), greedy(step, model, [prompt], length, steps)[0]
    assert np.isfinite(alone).all()
    for size in sizes:
        prompts = [rng.integers(0, 64, rng.integers(1, len(prompt) + 5)).tolist() for _ in range(size)]
        prompts[size * 2 // 3] = prompt
        assert_same_bits(greedy(step, model, prompts, length, steps)[size * 2 // 3], alone)
    return alone


@pytest.mark.parametrize("name", slow_after(1, CONFIGS))
def test_logits_are_those_of_transformers(name, tmp_path):
    model = llama.load(write(tmp_path, CONFIGS[name]), dtype=F32)
    with jax.default_matmul_precision("highest"):
        assert_close(logits_after_each_token(llama.forward, model), EXPECTED[name][7:], 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "dtype", "tolerance"),
    [("bf16", F32, 2e-5), ("bf16", BF16, 0.04), ("int8", BF16, 0.06), ("int4", BF16, 0.4)],
)
def test_rewritten_logits_are_close_to_them(weights, dtype, tolerance, tmp_path):
    model = llama.load(write(tmp_path, BASE), weights, dtype)
    with jax.default_matmul_precision("highest"):
        assert_close(logits_after_each_token(INVARIANT, model), EXPECTED["llama"][7:], tolerance)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_every_product_and_sum_of_a_step_is_on_a_kernel(weights, tmp_path):
    model, row = llama.load(write(tmp_path, BASE), weights), np.zeros(3, np.int32)
    arguments = model, [(np.zeros((3, 2, 20, 16), BF16),) * 2] * 2, row[:, None], row, row
    report = sk.report(llama.forward, sk.Config(batch_invariant=True))(*arguments)
    assert [entry for entry in report if entry.plan.kernel == "xla"] == []
    assert sum(f" x i{weights[-1]}[" in entry.product for entry in report) == 2 * 7
    assert not any("widened first" in entry.reason for entry in report)
    text = jax.jit(INVARIANT).lower(*arguments).as_text()
    assert (count_calls(text), "dot_general" in text) == (len(report), False) == (2 * (9 + 3) + 2, False)


@pytest.mark.parametrize(
    "case", slow_after(1, [("bf16", BF16), ("bf16", F32), ("int8", BF16), ("int4", BF16)]), ids=str
)
def test_a_sequence_has_the_same_logits_in_any_batch(case, tmp_path):
    model = llama.load(write(tmp_path, SMOL if ON_GPU else BASE), *case)
    assert_invariant(model, TOKENS, 150, (3, 32, 100) if ON_GPU else (32,), steps=3)


@pytest.mark.gpu
def test_the_same_with_a_long_k_and_a_long_cache(tmp_path):
    assert_invariant(llama.load(write(tmp_path, QWEN)), TOKENS, 2048, (3, 32, 100), steps=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type must be one of .*'gemma'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type .*'yarn'"),
        ({"use_sliding_window": True}, "sliding window"),
    ],
)
def test_another_architecture_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        llama.load(write(tmp_path, BASE | change))


@pytest.mark.parametrize("prompt", [[], TOKENS])
def test_a_prompt_must_fit_the_cache(prompt, tmp_path):
    with pytest.raises(ValueError, match="must have 1 to 8 tokens"):
        next(llama.generate(llama.forward, llama.load(write(tmp_path, BASE)), [prompt], 8))


@pytest.mark.slow
def test_the_command_on_a_folder(tmp_path, capsys):
    words = {f"w{index}": index for index in range(64)}
    tokenizer = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}, "added_tokens": []}
    tokenizer |= {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}}
    settings = {"bos_token": {"content": "w1"}, "chat_template": "{{ bos_token }} {{ messages[0].content }} w7"}
    (write(tmp_path, BASE) / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert llama.encode(tmp_path, llama.load_tokenizer(tmp_path), "w5 w9") == [1, 5, 9, 7]

    llama.main(["w5 w9", "--model", str(tmp_path), "--tokens", "4", "--batch", "2", "--weights", "int8", "--invariant"])
    printed = re.findall(r"(.+): [\d.]+ tokens per second\n(?:w\d+ ?){4}\n", capsys.readouterr().out)
    assert printed == ["Plain JAX", "With rewrite"]


@downloads
def test_the_real_checkpoint_against_transformers():
    folder = llama.find(llama.MODEL)
    prompt = llama.encode(folder, llama.load_tokenizer(folder), QUESTION)
    assert prompt == EXPECTED["real_prompt"].tolist()
    with jax.default_matmul_precision("highest"):
        (logits,) = greedy(jax.jit(INVARIANT), llama.load(folder, dtype=F32), [prompt], 64, 8)
    assert logits.argmax(-1).tolist() == EXPECTED["real_answer"].tolist()
    assert_close(logits[:, ::128], EXPECTED["real_logits"], 2e-5)


@downloads
def test_the_real_checkpoint_at_any_batch_size():
    assert_invariant(llama.load(llama.find(llama.MODEL)), EXPECTED["real_prompt"].tolist(), 64, (3, 32, 100), steps=8)
