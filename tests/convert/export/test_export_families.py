"""Families that go out as transformers stores them: each export gives the right logits in its
engine, or is refused.

CI tries those that each stand for a rule, and REQUANT_STRESS=1 all that transformers can build.
"""

import shutil

import numpy as np
import pytest
from checkpoints import convert, export, read_json, update_json, write_tensors
from decoder import load_file
from programs import STRESS, tool, tool_json
from quantized import listing

from fixtures.tiny_gguf import write_from_hf
from tests.model.test_architectures import architectures

pytestmark = pytest.mark.slow

SOME_COMPRESSED = [
    *("gpt2", "whisper", "mixtral", "gemma3", "deepseek_v3", "qwen3_vl_moe", "mamba"),
    *("nemotron_h", "phimoe", "granitemoe"),
]
RECIPES = {
    "one scheme": ["--rule=*=int8:g32"],
    "two schemes": ["--preset=int8", "--rule=*[sh].0.*=int4:g32:sym"],
}


def small(architecture, directory):
    from fixtures.architectures import write_small

    write_small(architecture, directory)
    return directory


def their_logits(architecture, directory):
    """With the names that transformers did not find, or had no use for."""
    import torch

    from fixtures.architectures import class_of, logits_of

    model, problems = class_of(architecture).from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    return logits_of(model).numpy(), {kind: set(names) for kind, names in problems.items()}


def mlx_logits(directory):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from fixtures.architectures import TOKENS

    mx.disable_compile()  # which runs a C++ compiler
    return np.array(load_model(directory)[0](mx.array([TOKENS])).astype(mx.float32))


def assert_close(ours, theirs):
    finite = np.isfinite(theirs)
    assert np.linalg.norm(ours[finite] - theirs[finite]) < 1e-3 * np.linalg.norm(theirs[finite])


def is_refused(model, out, target):
    result = tool("export", model, out, "--to", target, "--dtype=f32", "--force", code=None)
    assert result.returncode == 0 or (result.returncode == 3 and "--to hf" in result.stderr)
    return result.returncode == 3


def check_compressed(architecture, source, recipe):
    """Gives how many schemes the export has, or None if it is refused."""
    model, floats, out = (source.parent / name for name in ("model", "floats", "out"))
    if tool("convert", source, model, "--force", *recipe, code=None).returncode == 2:
        convert(source, model, "--force", recipe[0])  # its layers have other names
    if is_refused(model, out, "compressed-tensors"):
        return None
    export(model, floats, "hf", "--dtype=f32", "--force")
    expected, usual_problems = their_logits(architecture, floats)
    found, problems = their_logits(architecture, out)
    assert all(names <= usual_problems[kind] for kind, names in problems.items()), problems
    assert_close(found, expected)
    return len(
        read_json(out / "config.json").get("quantization_config", {}).get("config_groups", {})
    )


@pytest.mark.parametrize("architecture", SOME_COMPRESSED)
def test_transformers_runs_compressed_tensors(tmp_path, architecture):
    source = small(architecture, tmp_path / "source")
    one, two = (check_compressed(architecture, source, recipe) for recipe in RECIPES.values())
    # GPT-2 has no linear layers, and Nemotron-H takes one scheme.
    assert (one, min(two, 2)) == {"gpt2": (0, 0), "nemotron_h": (1, 1)}.get(architecture, (1, 2))


@pytest.mark.parametrize("architecture", ["t5", "llama4_text"])
def test_what_transformers_loads_only_as_floats_is_refused(tmp_path, architecture):
    source = small(architecture, tmp_path / "source")
    assert check_compressed(architecture, source, ["--preset=int8"]) is None
    assert check_compressed(architecture, source, ["--rule=*=keep"]) == 0


def sections(config):
    """Those of the language model, by their keys."""
    for key, section in config.items():
        if isinstance(section, dict) and "vision" not in key:
            yield key, section
            yield from sections(section)


def plain(config):
    """With a rope base that is no default of mlx-lm's, and no window that matters."""
    for _, section in sections({"": config}):
        if "rope_theta" in section:
            section["rope_theta"] = 37.0
        if section.get("sliding_window"):
            section["sliding_window"] = section.get("max_position_embeddings", 1 << 20)
        if section.get("model_type") == "gemma3_text":
            kinds = ["sliding_attention", "full_attention"] * 9
            section["layer_types"] = kinds[: section["num_hidden_layers"]]


def scaled(**rope):
    def change(config):
        for key, section in sections(config):
            if section.get("rope_type") == "default" and key != "sliding_attention":
                section |= rope

    return change


def windowed(config):
    for _, section in sections({"": config}):
        if "sliding_window" in section:
            section["sliding_window"] = 4


VARIANTS = [
    scaled(rope_type="linear", factor=3.0),
    scaled(rope_type="yarn", factor=3.0, original_max_position_embeddings=8),
    windowed,
]


def check_mlx(architecture, source, *changes):
    """False if it is refused."""
    changed, model, floats, out = (source.parent / n for n in ("changed", "model", "floats", "out"))
    shutil.copytree(source, changed, dirs_exist_ok=True)
    config = read_json(source / "config.json")
    for change in changes:
        change(config)
    update_json(changed / "config.json", **config)
    convert(changed, model, "--preset=int8", "--force")
    if is_refused(model, out, "mlx"):
        return False
    export(model, floats, "hf", "--dtype=f32", "--force")
    assert_close(mlx_logits(out), their_logits(architecture, floats)[0])
    return True


def check_mlx_variants(architecture, source):
    return check_mlx(architecture, source, plain) and [
        check_mlx(architecture, source, plain, other) for other in VARIANTS
    ]


@pytest.mark.parametrize(
    ("architecture", "accepted"),
    [
        ("mixtral", [False, False, False]),
        ("gemma3", [True, True, True]),
        ("phi3", [False, False, False]),
        ("deepseek_v3", [True, True, True]),
        ("mistral3", [True, True, False]),
        ("mamba2", [True, True, True]),
        ("gpt2", False),
        ("llava_next", False),
    ],
)
def test_mlx_lm_runs_it_or_it_is_refused(tmp_path, architecture, accepted):
    assert check_mlx_variants(architecture, small(architecture, tmp_path / "source")) == accepted


def test_mlx_lm_runs_experts_whose_projections_have_different_encodings(tmp_path):
    source, out = small("mixtral", tmp_path / "source"), tmp_path / "out"
    rules = ["--rule=*.experts.*=int4:g32", "--rule=*.layers.1.*.w2.weight=int8:g32"]
    convert(source, out, "--to=mlx", *rules)
    stacks = [f"model.layers.1.mlp.experts.{kind}_proj.weight" for kind in ("up", "down")]
    assert [listing(out)[name]["encoding"] for name in stacks] == ["mlx:4:g32", "mlx:8:g32"]
    export(out, tmp_path / "hf", "hf", "--dtype=f32")
    assert_close(mlx_logits(out), their_logits("mixtral", tmp_path / "hf")[0])


@pytest.mark.parametrize("bits", [None, 8])
def test_the_mixtral_that_mlx_lm_saves_is_read(tmp_path, bits):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    source, saved = small("mixtral", tmp_path / "source"), tmp_path / "saved"
    model, config = load_model(source)
    if bits:
        model, config = quantize_model(model, config, group_size=32, bits=bits)
    save_model(saved, model)
    save_config(config, saved / "config.json")
    export(saved, tmp_path / "hf", "hf", "--dtype=f32")
    found, problems = their_logits("mixtral", tmp_path / "hf")
    assert not any(problems.values())
    assert_close(found, mlx_logits(saved))
    tool(
        "verify",
        convert(saved, tmp_path / "int8", "--preset=int8"),
        "--source",
        source,
        "--min-sqnr",
        35,
    )


def test_a_ggufs_mixtral_is_the_one_that_it_was_made_from(tmp_path):
    source = small("mixtral", tmp_path / "source")
    config, tensors = read_json(source / "config.json"), load_file(source / "model.safetensors")
    # As a Llama, the fixture gives it llama.cpp's names and stacks its experts.
    for old, new in [
        ("block_sparse_moe", "mlp"),
        ("w1", "gate_proj"),
        ("w2", "down_proj"),
        ("w3", "up_proj"),
    ]:
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    update_json(
        write_tensors(tmp_path / "llama", tensors) / "config.json",
        **config | {"model_type": "llama"},
    )
    path = write_from_hf(tmp_path / "llama", tmp_path / "model.gguf")
    report = tool_json("verify", path, "--source", source, code=None)
    assert [failure["check"] for failure in report["failures"]] == ["stop-tokens"]  # no tokenizer
    assert sum(t["bytes"] for t in report["tensors"]) == sum(t.nbytes for t in tensors.values())
    assert all(t["exact"] for t in report["tensors"])
    export(path, tmp_path / "mlx", "mlx")
    assert_close(mlx_logits(tmp_path / "mlx"), their_logits("mixtral", source)[0])


@pytest.mark.skipif(not STRESS, reason="make stress runs it")
@pytest.mark.parametrize("architecture", architectures() if STRESS else [None])
def test_every_architecture(tmp_path, architecture):
    source = small(architecture, tmp_path / "source")
    schemes = [check_compressed(architecture, source, recipe) for recipe in RECIPES.values()]
    print(f"{architecture}: schemes {schemes}, mlx {check_mlx_variants(architecture, source)}")
