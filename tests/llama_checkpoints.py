"""Small Llama-style checkpoints with seeded weights. `fixtures/make_llama.py` runs them in Transformers too."""

import json

import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

BASE = {
    "model_type": "llama",
    "hidden_act": "silu",
    "vocab_size": 64,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": BASE,
    "llama3": BASE | {"head_dim": 32, "tie_word_embeddings": False, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "mistral": BASE | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": BASE | {"model_type": "qwen2", "sliding_window": 5, "use_sliding_window": False},
}
TOKENS = [5, 61, 17, 3, 40, 40, 9, 33, 0, 58, 21, 12]
QUESTION = "Explain gravity to a child."


def to_bfloat16(x):
    """Rounds once. Older releases of ml_dtypes round to float32 first, which changes a few weights."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(bfloat16)


def write(folder, config):
    """Writes the weights in two files, as large checkpoints have them."""
    width, hidden, vocabulary = (config[f"{name}_size"] for name in ("hidden", "intermediate", "vocab"))
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = (head * config[f"num_{name}_heads"] for name in ("attention", "key_value"))
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for part, outputs in zip("qkv", (queries, keys, keys), strict=True):
        layer[f"self_attn.{part}_proj.weight"] = outputs, width
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{part}_proj.bias"] = (outputs,)
    layer |= {"self_attn.o_proj.weight": (width, queries), "mlp.down_proj.weight": (width, hidden)}
    layer |= {"mlp.gate_proj.weight": (hidden, width), "mlp.up_proj.weight": (hidden, width)}
    shapes = {"model.embed_tokens.weight": (vocabulary, width), "model.norm.weight": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (vocabulary, width)}
    shapes |= {f"model.layers.{i}.{name}": x for i in range(config["num_hidden_layers"]) for name, x in layer.items()}

    random = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(shapes)}
    tensors = {name: random.standard_normal(x) / x[-1] ** 0.5 + ("norm" in name) for name, x in shapes.items()}
    for file in set(files.values()):
        part = {name: to_bfloat16(x) for name, x in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
