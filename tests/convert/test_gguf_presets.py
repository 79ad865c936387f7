"""Which type each tensor of a GGUF gets: by preset, by budget, by rule and by advice."""

import re
import shlex
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import convert, gaussian
from llama_tools import fields, needs_llama_cpp
from programs import execute, tool, tool_json
from safetensors.numpy import load_file, save_file

from fixtures.tiny_gguf import tokenizer_metadata, translate, write_from_hf, write_gguf
from fixtures.tiny_models import write_model

TEXT = Path(__file__).parents[2] / "fixtures" / "demo.txt"
DOWN, UP = "blk.1.ffn_down.weight", "blk.1.ffn_up.weight"
STAND_INS = {"IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1"}
WRITABLE = STAND_INS | {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0"}


def make_source(directory, hidden_size, intermediate_size=256):
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    sizes |= {"num_attention_heads": 8, "head_dim": 32}
    write_model(directory / "hf", "llama", tokenizer=True, num_hidden_layers=3, **sizes)
    return directory / "hf"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_source(tmp_path_factory.mktemp("wide"), 256)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """256 divides the width of the down and output projections, and of no other matrix."""
    return make_source(tmp_path_factory.mktemp("narrow"), 160)


@pytest.fixture(scope="module", params=["wide", "narrow"])
def source(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def floats(source):
    return write_from_hf(source, source.parent / "floats.gguf", "smollm", kind="BF16")


def types_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: tensor.tensor_type.name for tensor in tensors if len(tensor.shape) > 1}


def llama_quantize(source, out, preset):
    execute(["llama-quantize", source, out, preset, 1], errors="replace")
    return out


@needs_llama_cpp
@pytest.mark.parametrize("preset", ["Q2_K", "q3_k", "Q4_K_S", "q4_k_m", "Q5_K_M"])
def test_a_preset_is_no_larger_than_llama_quantizes_file(source, floats, tmp_path, preset):
    theirs = llama_quantize(floats, tmp_path / "theirs.gguf", preset)
    for i, start in enumerate([floats, source]):
        ours = convert(start, tmp_path / f"{i}.gguf", "--preset", preset)
        assert 0.98 * theirs.stat().st_size <= ours.stat().st_size <= theirs.stat().st_size
    assert fields(ours)["general.file_type"] == fields(theirs)["general.file_type"]


@needs_llama_cpp
@pytest.mark.parametrize("preset", ["Q4_0", "q6_k", "Q8_0", "F16"])
def test_a_plain_preset_has_llama_quantizes_types(source, floats, tmp_path, preset):
    theirs = llama_quantize(floats, tmp_path / "theirs.gguf", preset)
    ours = convert(source, tmp_path / "ours.gguf", "--preset", preset)
    assert types_of(ours) == types_of(theirs)


def test_the_default_is_q4_k_m_and_advises_calibrating(wide, tmp_path):
    result = tool("convert", wide, tmp_path / "default.gguf")
    assert "requant-convert --self-calibrate" in result.stderr
    named = convert(wide, tmp_path / "named.gguf", "--preset", "Q4_K_M")
    assert types_of(named) == types_of(tmp_path / "default.gguf")
    assert set(types_of(named).values()) <= WRITABLE - STAND_INS


@pytest.mark.parametrize("preset", ["Q4_K_S", "Q4_K_M"])
def test_a_preset_of_q4_k_leaves_out_the_slower_type(wide, tmp_path, preset):
    named = convert(wide, tmp_path / "named.gguf", "--preset", preset)
    sized = convert(wide, tmp_path / "sized.gguf", "--target-size", named.stat().st_size)
    assert "IQ4_XS" in types_of(sized).values()
    assert "IQ4_XS" not in types_of(named).values()


def smallest_size(source, out):
    refusal = tool("convert", source, out, "--target-size", 1000, code=2).stderr
    return int(re.search(r"the smallest is (\d+) bytes", refusal)[1])


def test_the_file_is_within_a_hundredth_of_its_budget(source, tmp_path):
    smallest = smallest_size(source, tmp_path / "none.gguf")
    tool("convert", source, tmp_path / "none.gguf", "--target-size", smallest - 1, code=2)
    for budget in [smallest, *np.random.default_rng(0).integers(smallest, 2 * smallest, 15)]:
        out = convert(source, tmp_path / f"{budget}.gguf", "--target-size", budget)
        assert 0.99 * budget <= out.stat().st_size <= budget


def test_bits_count_the_whole_file(wide, tmp_path):
    out = convert(wide, tmp_path / "out.gguf", "--target-bits", 5)
    weights = sum(tensor.n_elements for tensor in gguf.GGUFReader(out).tensors)
    assert 4.95 <= 8 * out.stat().st_size / weights <= 5


@pytest.mark.parametrize("size", [["--preset", "IQ4_XS"], ["--target-bits", 6]])
def test_the_saved_recipe_gives_the_same_file(source, tmp_path, size):
    recipe = tmp_path / "recipe.json"
    first = convert(source, tmp_path / "a" / "model.gguf", *size, "--save-recipe", recipe)
    second = convert(source, tmp_path / "b" / "model.gguf", "--recipe", recipe)
    assert first.read_bytes() == second.read_bytes()
    other = convert(source, tmp_path / "other.gguf", "--recipe", recipe, "--preset", "Q2_K")
    assert other.stat().st_size < 0.95 * first.stat().st_size


def test_another_models_recipe_is_named(wide, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", {"blk.9.ffn_up.weight": gaussian(8, 256)})
    saved, out = tmp_path / "other.json", tmp_path / "out.gguf"
    convert(other, tmp_path / "small.gguf", "--save-recipe", saved)
    for recipe in (other, saved):
        refusal = tool("convert", wide, out, "--recipe", recipe, code=2).stderr
        assert f"--recipe {recipe}: it is for another model: 'blk.9.ffn_up.weight=" in refusal
    refusal = tool("convert", other, out, "--recipe", saved, "--rule", "x=keep", code=2).stderr
    assert "--rule 'x=keep' matches no tensor" in refusal


@pytest.mark.parametrize("preset", ["Q3_K_S", "Q5_K_M"])
def test_a_budget_is_named_after_the_nearest_preset(wide, tmp_path, preset):
    size = convert(wide, tmp_path / "named.gguf", "--preset", preset).stat().st_size
    out = convert(wide, tmp_path / "out.gguf", "--target-size", size)
    assert fields(out)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{preset}"]


@pytest.mark.parametrize(
    ("asked", "given"), [("q3_k", "IQ4_NL"), ("Q5_K", "Q5_0"), ("gguf:q6_K", "Q8_0")]
)
def test_a_rule_gives_an_odd_width_a_type_that_fits(narrow, tmp_path, asked, given):
    out = tmp_path / "out.gguf"
    warning = tool("convert", narrow, out, "--rule", f"*={asked}").stderr
    assert (types_of(out)[DOWN], types_of(out)[UP]) == (asked[-4:].upper(), given)
    assert f"160 wide: gguf:{given} in place of" in warning


@pytest.mark.parametrize("options", [[], ["--preset", "Q4_0"], ["--rule", "*=Q4_K"]])
def test_a_width_that_no_block_divides_stays_in_floats(tmp_path, options):
    out = convert(make_source(tmp_path, 256, 72), tmp_path / "out.gguf", *options)
    assert types_of(out)[DOWN] in {"F16", "BF16"} and types_of(out)[UP] in WRITABLE


def test_a_rule_takes_either_name(wide, tmp_path):
    rules = ["--rule", "blk.1.*=Q2_K", "--rule", "*.up_proj.*=q8_0"]
    types = types_of(convert(wide, tmp_path / "out.gguf", *rules))
    assert (types[DOWN], types[UP]) == ("Q2_K", "Q8_0")


@pytest.mark.parametrize(
    ("option", "value", "instead"),
    [
        ("--preset", "int4", "--preset Q4_K_M"),
        ("--preset", "FP8", "--preset Q8_0"),
        ("--rule", "*.mlp.*=int4", "--rule '*.mlp.*=gguf:Q4_K'"),
        ("--rule", "*=int8", "--rule '*=gguf:Q8_0'"),
        ("--rule", "*=IQ3_S", "gguf:Q3_K"),
        ("--rule", "*=Q5_K_M", "gguf:Q5_K"),
    ],
)
def test_what_a_gguf_cannot_hold_is_refused(wide, tmp_path, option, value, instead):
    assert instead in tool("convert", wide, tmp_path / "out.gguf", option, value, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_preset_that_our_types_cannot_meet_is_refused(tmp_path):
    tensors = {f"blk.{i}.ffn_up.weight": gaussian(64, 256, seed=i) for i in range(4)}
    source = write_gguf(tmp_path / "source.gguf", tensors)
    result = tool("convert", source, tmp_path / "out.gguf", "--preset", "IQ2_M", code=2)
    assert "--preset IQ2_M" in result.stderr and "the smallest is" in result.stderr


@pytest.mark.parametrize(
    "size", [["--preset", "Q5_K_M"], ["--preset", "Q8_0"], ["--target-bits", 9]]
)
def test_a_small_type_is_not_widened(wide, tmp_path, size):
    small = convert(wide, tmp_path / "small.gguf", "--rule", "*=Q3_K")
    result = tool("convert", small, tmp_path / "out.gguf", *size)
    assert set(types_of(tmp_path / "out.gguf").values()) == {"Q3_K"}
    assert "rounded again" not in result.stderr
    label = fields(tmp_path / "out.gguf")["general.file_type"]
    assert label == fields(small)["general.file_type"]
    assert ("the file is labelled" in result.stderr) == ("--preset" in size)


def test_rounding_twice_gets_a_warning(wide, tmp_path):
    large = convert(wide, tmp_path / "large.gguf", "--preset", "Q6_K")
    assert "the two errors add up" in tool("convert", large, tmp_path / "out.gguf").stderr


def test_the_pieces_of_a_fused_tensor_share_a_type(wide, tmp_path):
    tensors, metadata, architecture = translate(wide)
    for i in range(3):
        pieces = [tensors.pop(f"blk.{i}.attn_{name}.weight") for name in "qkv"]
        tensors[f"blk.{i}.attn_qkv.weight"] = np.concatenate(pieces)
    metadata |= tokenizer_metadata(wide, "smollm", len(tensors["token_embd.weight"]))
    fused = write_gguf(tmp_path / "fused.gguf", tensors, metadata, architecture)
    options = ["--calibrate", TEXT, "--max-tokens", 64, "--rule", "*.0.self_attn.v_proj.*=Q8_0"]
    budget = int(1.5 * smallest_size(fused, tmp_path / "out.gguf"))
    out = convert(fused, tmp_path / "out.gguf", "--target-size", budget, *options)
    assert 0.99 * budget <= out.stat().st_size <= budget
    assert types_of(out).keys() == types_of(fused).keys()
    assert types_of(out)["blk.0.attn_qkv.weight"] == "Q8_0"


def test_without_a_text_the_head_keeps_its_type_where_the_size_allows(tmp_path):
    shapes = {"token_embd": 2048} | {f"blk.{i}.attn_v": 256 for i in range(8)}
    tensors = {f"{name}.weight": gaussian(rows, 256) for name, rows in shapes.items()}
    source = write_gguf(tmp_path / "source.gguf", tensors)
    named = convert(source, tmp_path / "named.gguf", "--preset", "Q3_K_S")
    sized = convert(source, tmp_path / "sized.gguf", "--target-size", named.stat().st_size)
    assert types_of(named)["token_embd.weight"] == types_of(sized)["token_embd.weight"] == "Q6_K"

    smallest = smallest_size(source, tmp_path / "tight.gguf")
    for budget in np.linspace(smallest, named.stat().st_size, 12).astype(int):
        tight = convert(source, tmp_path / "tight.gguf", "--target-size", budget, "--force")
        assert tight.stat().st_size <= budget


@pytest.mark.parametrize(("gain", "block"), [(1, 256), (300, 32)])
def test_a_head_whose_inputs_have_an_outlier_takes_small_blocks(tmp_path, gain, block):
    """llama.cpp rounds a block's inputs with one scale, so an outlier spoils all that share it."""
    source = make_source(tmp_path, 256)
    tensors = load_file(source / "model.safetensors")
    tensors["model.norm.weight"][0] *= gain
    tensors["lm_head.weight"][:, 0] = 0
    save_file(tensors, source / "model.safetensors")
    model = convert(source, tmp_path / "model.gguf", "--preset", "Q4_K_S", "--calibrate", TEXT)
    head = gguf.GGMLQuantizationType[types_of(model)["output.weight"]]
    assert gguf.GGML_QUANT_SIZES[head][0] == block


def test_a_preset_serves_a_directory_too(wide, tmp_path):
    plan = tool_json("convert", wide, tmp_path / "out", "--preset", "Q4_K_M", "--dry-run")
    encodings = {tensor["encoding"] for tensor in plan["tensors"]} - {"bf16"}
    assert {encoding.removeprefix("gguf:") for encoding in encodings} <= WRITABLE
    assert 4.5 < plan["bits_per_weight"] < 5.5


@needs_llama_cpp
@pytest.mark.parametrize("maker", ["requant", "llama-quantize"])
def test_the_advised_command_runs_and_helps(source, floats, tmp_path, maker):
    model = tmp_path / "it's mine.gguf"
    if maker == "requant":
        convert(source, model, "--preset", "Q3_K_M")
    else:
        llama_quantize(floats, model, "Q3_K_M")
    measure = ["--source", source, "--text", TEXT, "--max-tokens", 48]
    summary = tool("verify", model, *measure, code=None).stdout.replace("\\\n", "")
    [command] = [shlex.split(line) for line in summary.splitlines() if "--recipe" in line]
    tool("convert", *command[1:])

    before, after = (tool_json("verify", path, *measure, code=None) for path in (model, command[2]))
    advice = before["model"]["advice"]
    assert {item["rule"].split("=gguf:")[1] for item in advice} <= WRITABLE
    added = after["checkpoint"]["bytes"] - before["checkpoint"]["bytes"]
    assert added == sum(item["added_bytes"] for item in advice) > 0
    assert after["model"]["kl_mean"] < before["model"]["kl_mean"]
