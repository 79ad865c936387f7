"""Checkpoints and texts that are the same on every machine, with every version of NumPy.

Random numbers come from SHAKE-128, and meet only arithmetic that IEEE 754 defines to the last bit.
Any change here means recording the pins anew.
"""

import hashlib
import itertools
import math
import re
from string import ascii_lowercase

import ml_dtypes
import numpy as np
from checkpoints import EMBEDDING
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fixtures.layout import tensor_shapes
from fixtures.tiny_models import write_json, write_weights

# With a space before it, each word is one token, whose id is its place here.
WORDS = [first + second for first, second in itertools.product(ascii_lowercase, repeat=2)]

# No group divides these widths.
COMMON = {
    "vocab_size": 301,
    "hidden_size": 150,
    "intermediate_size": 203,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-4,
    "rope_theta": 3000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 75}
MODELS = {
    "dense": {"model_type": "llama"},
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "mixture": {"model_type": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "hybrid": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 40,
        "linear_conv_kernel_dim": 4,
        "shared_expert_intermediate_size": 70,
        **EXPERTS,
    },
}
# These give a block's result, which is smaller than the stream, as in a trained model.
RESULTS = re.compile(r".*\.(o|out|down)_proj\.weight")


def uniform(seed, *shape):
    """In [0, 1), in steps of 2⁻¹⁶."""
    stream = hashlib.shake_128(seed.encode()).digest(2 * math.prod(shape))
    return np.frombuffer(stream, "<u2").reshape(shape) / 2**16


def bell(seed, *shape):
    """Nearly normal, with a deviation of 1 and in steps of 2⁻¹⁵."""
    return 2 * (uniform(seed, 3, *shape).sum(axis=0) - 1.5)


def heavy_tailed(seed, *shape):
    """One value in 64 is three times as large, so that the choice of a scale matters."""
    return bell(seed, *shape) * np.where(uniform(f"{seed} tails", *shape) < 1 / 64, 3, 1)


def correlated(seed, rows, width):
    """Rows like a real model's activations: a falling spectrum, a mean, and a few loud channels."""
    strengths = 256 // (4 + np.arange(width) // 2) + 1
    factors = np.rint(16 * bell(f"{seed} factors", rows, width)) * strengths
    factors[:, 0] += 1024
    # Whole numbers this small add up exactly, in any order.
    mixed = factors @ np.rint(16 * bell(f"{seed} directions", width, width))
    loudness = np.where(np.arange(width) % 37 == 5, 6, 1)
    return mixed * loudness / 2**18


def _draw(name, shape, config):
    if name.endswith("norm.weight"):
        # The hybrid adds one to each norm's weight, but for that of its linear attention.
        centred = "layer_types" in config and "linear_attn" not in name
        return uniform(name, *shape) + (-0.5 if centred else 0.5)
    if name.endswith("A_log"):
        return 5 * uniform(name, *shape) - 4
    if name.endswith("bias"):
        return 0.3 * bell(name, *shape)
    gain = 0.25 if RESULTS.fullmatch(name) else 1
    return heavy_tailed(name, *shape) * (gain / math.sqrt(shape[-1]))


def write_pinned(directory, model, embedding=None, **changes):
    """Writes one of MODELS, and returns its config and its tensors."""
    config = COMMON | MODELS[model] | changes
    shapes = tensor_shapes(config)
    tensors = {name: _draw(name, shape, config) for name, shape in shapes.items()}
    if embedding:
        tensors[EMBEDDING] = embedding(EMBEDDING, *shapes[EMBEDDING])
    tensors = {n: t.astype(np.float32).astype(ml_dtypes.bfloat16) for n, t in tensors.items()}
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / "config.json", config)
    write_weights(directory, tensors)
    return config, tensors


def write_readable(directory, model, **changes):
    """Like write_pinned, with a tokenizer, and with inputs that calibration can gain on."""
    starts = [f"Ġ{letter}" for letter in ascii_lowercase]
    pieces = [f"Ġ{word}" for word in WORDS] + starts + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(piece[:-1], piece[-1]) for piece in starts + pieces[: len(WORDS)]]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    written = write_pinned(directory, model, correlated, vocab_size=len(pieces), **changes)
    tokenizer.save(str(directory / "tokenizer.json"))
    return written


def draw_tokens(seed, count, vocabulary=26 * 26):
    """Low ids are the commonest."""
    draws = uniform(seed, count)
    return (draws * draws * vocabulary).astype(int)


def write_text(path, tokens):
    path.write_text("".join(f" {WORDS[token]}" for token in tokens))
    return path
