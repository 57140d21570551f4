"""Generates text from a Llama-style checkpoint, in plain JAX, and times it with and without `rewrite`.

The model makes no call to jax_splitk's products. Needs the extra `examples`.
"""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tqdm import tqdm

import jax_splitk as sk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The type of the codes, and how many weights of one output share a scale.
QUANTISED = {"int8": (jnp.int8, None), "int4": (jnp.int4, 32)}
# Settings that change the arithmetic, and the values of them that this file computes.
SUPPORTED = {"model_type": ("llama", "mistral", "qwen2"), "hidden_act": ("silu",), "quantization_config": (None,)}

Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values, as [batch, groups, length, head].


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    tensors: dict[str, Any]  # By their names in the checkpoint. A matrix is [outputs, inputs].
    frequencies: jax.Array  # Of the rotary embedding, one for each pair of a head's elements.
    layers: int = dataclasses.field(metadata={"static": True})
    groups: int = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})


def find(name: str) -> Path:
    files = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors"]
    return Path(name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=files))


def load(folder: Path, weights: str = "bf16", dtype: Any = jnp.bfloat16) -> Model:
    config = json.loads((folder / "config.json").read_text())
    for name, values in SUPPORTED.items():
        if config.get(name) not in values:
            raise ValueError(f"the checkpoint's {name} must be one of {values}, got {config.get(name)!r}")
    if config.get("use_sliding_window"):
        raise ValueError("a sliding window in some of the layers is not supported")
    tensors: dict[str, Any] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safetensors.safe_open(path, "numpy") as file:
            for name in tqdm(file.keys(), f"Loading {path.name}", leave=False):
                tensor = tensors[name] = jnp.asarray(file.get_tensor(name), dtype)
                if weights != "bf16" and name.endswith("_proj.weight"):
                    qtype, group = QUANTISED[weights]
                    tensors[name] = sk.quantize(tensor, qtype, block=(1, group), symmetric=group is None)
    if not tensors:
        raise ValueError(f"{folder} holds no model*.safetensors")
    groups = config.get("num_key_value_heads") or config["num_attention_heads"]
    window = config.get("sliding_window") if config["model_type"] == "mistral" else None
    return Model(tensors, frequencies(config), config["num_hidden_layers"], groups, config["rms_norm_eps"], window)


def frequencies(config: dict[str, Any]) -> jax.Array:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    result = float(rope.get("rope_theta") or config.get("rope_theta", 1e4)) ** -(np.arange(0, head, 2) / head)
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "llama3":  # Those that turn only a few times in the original context are slowed down.
        turns = result * rope["original_max_position_embeddings"] / (2 * np.pi)
        result *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind != "default":
        raise ValueError(f"the checkpoint's rope_type must be 'default' or 'llama3', got {kind!r}")
    return jnp.asarray(result, jnp.float32)


def linear(model: Model, name: str, x: jax.Array) -> jax.Array:
    w, bias = model.tensors[f"{name}.weight"], model.tensors.get(f"{name}.bias")
    # `dequantize` is plain JAX, which `rewrite` recognises, so the product reads the codes.
    y = x @ (w.dequantize() if isinstance(w, sk.Quantized) else w).T
    return y if bias is None else y + bias


def rms_norm(model: Model, name: str, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + model.epsilon)
    return wide.astype(x.dtype) * model.tensors[f"{name}.weight"]


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    (a, b), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend(model: Model, name: str, x: jax.Array, positions: jax.Array, cache: tuple[jax.Array, ...]) -> Any:
    batch, groups, length, head = cache[0].shape
    q, k, v = (linear(model, f"{name}.{part}_proj", x).reshape(*x.shape[:2], groups, -1, head) for part in "qkv")
    angles = positions[:, :, None, None, None] * model.frequencies
    rows = jnp.arange(batch)[:, None]
    keys = cache[0].at[rows, :, positions].set(rotate(k, angles)[:, :, :, 0])
    values = cache[1].at[rows, :, positions].set(v[:, :, :, 0])

    scores = jnp.einsum("btgqd,bgsd->bgtqs", rotate(q, angles), keys, preferred_element_type=jnp.float32)
    age = positions[:, None, :, None, None] - jnp.arange(length)
    scores = jnp.where((age >= 0) & (age < (model.window or length)), scores * head**-0.5, -jnp.inf)
    attended = jnp.einsum("bgtqs,bgsd->btgqd", jax.nn.softmax(scores).astype(x.dtype), values)
    return linear(model, f"{name}.o_proj", attended.reshape(*x.shape[:2], -1)), (keys, values)


def forward(model: Model, cache: Cache, tokens: jax.Array, start: jax.Array, last: jax.Array) -> Any:
    """Row `i` of `tokens` continues sequence `i` from position `start[i]`. Gives the logits after column `last[i]`."""
    positions = start[:, None] + jnp.arange(tokens.shape[1])
    embedding = model.tensors["model.embed_tokens.weight"]
    x, updated = embedding[tokens], []
    for index, layer_cache in enumerate(cache):
        name = f"model.layers.{index}"
        normed = rms_norm(model, f"{name}.input_layernorm", x)
        attended, layer_cache = attend(model, f"{name}.self_attn", normed, positions, layer_cache)
        updated.append(layer_cache)
        x += attended
        normed = rms_norm(model, f"{name}.post_attention_layernorm", x)
        gate, up = (linear(model, f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
        x += linear(model, f"{name}.mlp.down_proj", jax.nn.silu(gate) * up)
    x = rms_norm(model, "model.norm", x[jnp.arange(len(x)), last])
    logits = jnp.matmul(x, model.tensors.get("lm_head.weight", embedding).T, preferred_element_type=jnp.float32)
    return logits.argmax(-1), logits, updated


def generate(step: Callable[..., Any], model: Model, prompts: Sequence[Sequence[int]], length: int) -> Iterator[Any]:
    """Yields each step's greedy tokens and logits, until the longest sequence fills a cache of `length`."""
    lengths = np.array([len(prompt) for prompt in prompts])
    if lengths.min() < 1 or lengths.max() > length:
        raise ValueError(f"a prompt must have 1 to {length} tokens, got {lengths.min()} to {lengths.max()}")
    shape = len(prompts), model.groups, length, 2 * len(model.frequencies)
    empty = functools.partial(jnp.zeros, shape, model.tensors["model.norm.weight"].dtype)
    # Padding lies in a sequence's future, so it is masked until a real token overwrites it.
    padded = np.array([[*prompt, *[0] * (lengths.max() - len(prompt))] for prompt in prompts])
    zeros = np.zeros_like(lengths)
    tokens, logits, cache = step(model, [(empty(), empty()) for _ in range(model.layers)], padded, zeros, lengths - 1)
    yield tokens, logits
    for done in range(length - lengths.max()):
        tokens, logits, cache = step(model, cache, tokens[:, None], lengths + done, zeros)
        yield tokens, logits


def load_tokenizer(folder: Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Version 1 encodes only once compiled, and `transformers` holds an environment at version 0.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(folder: Path, tokenizer: Any, text: str) -> list[int]:
    """As a user's turn, if the checkpoint has a chat template."""
    template, settings = folder / "chat_template.jinja", json.loads((folder / "tokenizer_config.json").read_text())
    source = template.read_text() if template.exists() else settings.get("chat_template")
    if source:
        marks = {
            name: x["content"] if isinstance(x, dict) else x
            for name, x in settings.items()
            if x and name.endswith("_token")
        }
        chat = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
        text = chat.render(marks, messages=[{"role": "user", "content": text}], add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=not source).ids)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Explain gravity to a child.", help="what to ask")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--weights", choices=["bf16", *QUANTISED], default="bf16", help="of the layers' matrices")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--batch", type=int, default=1, help="copies of the prompt")
    parser.add_argument("--invariant", action="store_true", help="the same logits at any batch size")
    options = parser.parse_args(argv)
    if options.tokens < 2 or options.batch < 1:
        parser.error("--tokens must be at least 2, and --batch at least 1")

    folder = find(options.model)
    model, tokenizer = load(folder, options.weights), load_tokenizer(folder)
    prompt = encode(folder, tokenizer, options.prompt)
    ends = json.loads((folder / "config.json").read_text()).get("eos_token_id")

    rewritten = sk.rewrite(forward, sk.Config(batch_invariant=options.invariant))
    for name, function in (("Plain JAX", forward), ("With rewrite", rewritten)):
        step = jax.jit(function, donate_argnums=1)
        run = functools.partial(generate, step, model, [prompt] * options.batch, len(prompt) + options.tokens - 1)
        for _ in tqdm(zip(range(2), run(), strict=False), f"{name}: compiling", total=2, leave=False):
            pass
        answer, times = [], []
        for tokens, _ in tqdm(run(), name, total=options.tokens, unit="token", leave=False):
            answer.append(tokens.tolist()[0])
            times.append(time.perf_counter())
        end = next((i for i, token in enumerate(answer) if np.isin(token, ends)), None)
        rate = options.batch * (len(times) - 1) / (times[-1] - times[0])
        print(f"{name}: {rate:.1f} tokens per second\n{tokenizer.decode(answer[:end])}\n")


if __name__ == "__main__":
    main()
