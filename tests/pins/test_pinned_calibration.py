"""What calibration and budgets gain, measured on other text than they were given.

Their bytes vary with the processor, the BLAS and the threads, so errors are pinned, in dB.
"""

import decoder
import numpy as np
import pytest
from checkpoints import EMBEDDING, HEAD, convert, logits, sqnr_db
from pinned_models import draw_tokens, write_readable, write_text
from programs import tool_json

pytestmark = pytest.mark.slow

CONTEXT = 128
CALIBRATION = draw_tokens("calibration", 32 * CONTEXT)
HELD_OUT = draw_tokens("held out", 8 * CONTEXT).reshape(-1, CONTEXT)
# Enough weights that the luck of their rounding averages out.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8, "head_dim": 32}


def project_all(config, tensors):
    """A Llama's pass over the held-out text, in NumPy. Gives each projection's outputs."""
    weights = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    outputs, size = {}, config["head_dim"]
    angles = np.outer(np.arange(CONTEXT), config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    future = np.triu(np.full((CONTEXT, CONTEXT), -np.inf, np.float32), 1)

    def project(name, x):
        outputs[name] = x @ weights[f"{name}.weight"].T
        return outputs[name]

    def norm(name, x):
        energy = np.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]
        return x / np.sqrt(energy) * weights[f"{name}.weight"]

    def heads(x):
        x = x.reshape(*HELD_OUT.shape, -1, size).swapaxes(1, 2)
        return x.repeat(config["num_attention_heads"] // x.shape[1], 1)

    def rotate(x):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    stream = weights["model.embed_tokens.weight"][HELD_OUT.ravel()]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        x = norm(f"{layer}.input_layernorm", stream)
        q, k, v = (heads(project(f"{layer}.self_attn.{kind}_proj", x)) for kind in "qkv")
        scores = np.exp(rotate(q) @ rotate(k).swapaxes(2, 3) / size**0.5 + future)
        mixed = (scores @ v / scores.sum(-1, keepdims=True)).swapaxes(1, 2)
        stream = stream + project(f"{layer}.self_attn.o_proj", mixed.reshape(len(stream), -1))
        x = norm(f"{layer}.post_attention_layernorm", stream)
        gate, up = (project(f"{layer}.mlp.{kind}_proj", x) for kind in ("gate", "up"))
        stream = stream + project(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    project("lm_head", norm("model.norm", stream))
    return outputs


@pytest.fixture(scope="module")
def calibrate(tmp_path_factory):
    text = write_text(tmp_path_factory.mktemp("text") / "calibration.txt", CALIBRATION)
    return ["--calibrate", text, "--context", CONTEXT]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """The directory, its config, and the outputs of its projections."""
    directory = tmp_path_factory.mktemp("dense")
    config, tensors = write_readable(directory, "dense", **WIDE)
    return directory, config, project_all(config, tensors)


def output_sqnr(dense, model):
    """Of the first projections, whose inputs are the source's own, and the mean over all."""
    _, config, expected = dense
    actual = project_all(config, decoder.decode(model))
    first = (np.hstack(list(outputs.values())[:3]) for outputs in (expected, actual))
    each = [sqnr_db(expected[name], actual[name]) for name in expected]
    return {"first": round(sqnr_db(*first), 3), "all": round(np.mean(each), 3)}


def test_numpy_runs_the_same_model(dense):
    directory, _, outputs = dense
    actual = logits(directory, HELD_OUT[0], "reference")
    np.testing.assert_allclose(actual, outputs["lm_head"][:CONTEXT], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "encoding",
    [
        *("int3:g32", "int4:g64", "int4:g128:sym", "int5:g128", "int8:g32", "unary:15"),
        *("int4:g128:asym", "fp8:channel"),
    ],
)
def test_output_error(dense, calibrate, tmp_path, encoding, pin):
    rules = [f"--rule={glob}={encoding}" for glob in ("*_proj.weight", "lm_head.weight")]
    out = convert(dense[0], tmp_path / "out", *rules, "--rule=*embed*=keep", *calibrate)
    results = output_sqnr(dense, out)
    if encoding.startswith("int8"):
        # Calibration sees the rounding of activations too, which varies with the processor.
        del results["all"]
    pin(results, within=0.1)


def test_tied_head(calibrate, tmp_path, pin):
    """Its error as the head, and as the embedding, which calibration must not spoil."""
    source = tmp_path / "source"
    config, tensors = write_readable(source, "dense", tie_word_embeddings=True, **WIDE)
    out = convert(source, tmp_path / "out", "--rule=*=keep", "--rule=*embed*=int4", *calibrate)
    tables = tensors[EMBEDDING], decoder.decode(out)[EMBEDDING]
    scores = (project_all(config, tensors | {HEAD: table})["lm_head"] for table in tables)
    pin({"head": round(sqnr_db(*scores), 3), "embedding": round(sqnr_db(*tables), 3)}, within=0.1)


@pytest.mark.parametrize("model", ["mixture", "hybrid"])
def test_logit_error(calibrate, tmp_path, model, pin):
    """Tokens that go to another expert by luck move even the median by 0.1 dB."""
    source, tokens = tmp_path / "source", HELD_OUT.ravel()
    write_readable(source, model, **WIDE)
    out = convert(source, tmp_path / "out", "--preset", "int4", *calibrate)
    pairs = zip(logits(source, tokens, "reference"), logits(out, tokens, "reference"), strict=True)
    pin({"calibrated": round(np.median([sqnr_db(*pair) for pair in pairs]), 3)}, within=0.4)


def test_budget_with_a_text(dense, calibrate, tmp_path, pin):
    out = convert(dense[0], tmp_path / "out", "--target-bits", 4.6, *calibrate)
    pin({"all": output_sqnr(dense, out)["all"]}, within=0.1)


@pytest.mark.parametrize("model", ["dense", "mixture", "hybrid"])
def test_what_verify_measures(tmp_path, model, pin):
    source, text = tmp_path / "source", write_text(tmp_path / "text.txt", HELD_OUT[:3].ravel())
    write_readable(source, model)
    out = convert(source, tmp_path / "out", "--preset", "int4")
    report = tool_json("verify", out, "--source", source, "--text", text, "--context", CONTEXT)
    figures = {key: report["model"][key] for key in ("kl_mean", "kl_median", "perplexity")}
    for key in ("stream_error", "kl_share"):
        figures |= {f"{key} of {t['name']}": t[key] for t in report["tensors"] if key in t}
    pin({key: round(10 * np.log10(value), 4) for key, value in figures.items()}, within=0.01)
