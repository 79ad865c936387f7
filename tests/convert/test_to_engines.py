"""--to compressed-tensors and --to mlx: what is chosen, written, resumed and refused."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from checkpoints import UP, by_name, contents, convert, export, library_values, read_json
from decoder import load_file
from programs import BUILD, faulty_convert, tool, tool_json
from safetensors.numpy import save_file

from fixtures.portable_models import write_portable, write_wide
from fixtures.tiny_models import write_weights
from tests.convert.test_gguf_destination import count_calls
from tests.convert.test_interruptions import on_tmpfs
from tests.convert.test_to_gguf import CALIBRATE
from tests.formats.test_adapters import write_adapter
from tests.verify.test_damage import flip

COMPRESSED, MLX = ["--to", "compressed-tensors"], ["--to", "mlx"]
WEIGHTS_ONLY = ["w4a16", "w4a16-asym", "w8a16", "fp8-dynamic", "nvfp4a16", "mxfp4a16"]
FOR_MLX = ["int4", "mixed", "w4a16", "w4a16-asym", "w8a16", "mxfp4a16"]
HELD = [(COMPRESSED, preset) for preset in WEIGHTS_ONLY] + [(MLX, preset) for preset in FOR_MLX]
LAYER = "model.layers.0."
FUSED = ["self_attn.[qkv]_proj", "mlp.(gate|up)_proj"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    home = tmp_path_factory.mktemp("sources")
    return {family: write_wide(home / family, family) for family in ("llama", "qwen3_moe")}


def encodings(source, out, *options):
    listed = tool_json("convert", source, out, *options, "--dry-run")["tensors"]
    return {tensor["name"]: tensor["encoding"] for tensor in listed}


def twin_directory(source, out, choices, evidence=()):
    """Our own directory with the same encodings, whose values no packer has touched."""
    rules = [f"--rule={name}={kind}" for name, kind in encodings(source, out, *choices).items()]
    return convert(source, out, *rules, *evidence)


def assert_same_values(out, directory):
    written = library_values(out)
    for name, values in library_values(directory).items():
        assert np.array_equal(written[name], values), name


@pytest.mark.parametrize(("target", "preset"), HELD)
@pytest.mark.parametrize(("family", "evidence"), [("llama", CALIBRATE), ("qwen3_moe", [])])
def test_nothing_is_rounded_twice(sources, tmp_path, family, evidence, target, preset):
    source, choices = sources[family], [*target, "--preset", preset]
    out = convert(source, tmp_path / "out", *choices, *evidence)
    directory = twin_directory(source, tmp_path / "directory", choices, evidence)
    assert_same_values(out, directory)
    report = export(directory, tmp_path / "exported", target[1])
    assert all(tensor["exact"] for tensor in report["tensors"].values())
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "exported" / name).read_bytes() == (out / name).read_bytes()


@pytest.mark.parametrize("preset", WEIGHTS_ONLY)
def test_calibration_lowers_every_presets_kl(sources, tmp_path, preset):
    source, choices = sources["llama"], [*COMPRESSED, "--preset", preset]
    models = [
        convert(source, tmp_path / "plain", *choices),
        convert(source, tmp_path / "calibrated", *choices, *CALIBRATE),
    ]
    words = ["--source", source, "--text", *CALIBRATE[1:], "--no-ranking"]
    plain, calibrated = (m["model"] for m in tool_json("verify", *models, *words)["models"])
    assert calibrated["kl_mean"] < plain["kl_mean"]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fused_projections_share_their_global_scales(tmp_path, family):
    source = write_wide(tmp_path / "source", family)
    tensors = load_file(source / "model.safetensors")
    key = LAYER + "self_attn.k_proj.weight"
    tensors[key][-1, -1] = 50
    save_file(tensors, source / "model.safetensors")
    out = convert(source, tmp_path / "out", *COMPRESSED, "--preset=NVFP4", *CALIBRATE)
    written = load_file(out / "model.safetensors")

    def scales(modules, kind):
        pattern = f"{LAYER}{modules}.{kind}_global_scale"
        return [value.item() for name, value in written.items() if re.fullmatch(pattern, name)]

    for kind in ("weight", "input"):
        for modules in ("self_attn.[qkv]_proj", "mlp.*(gate|up)_proj"):
            found = scales(modules, kind)
            assert len(found) > 1 and len(set(found)) == 1 and found[0] != 1
    assert scales("self_attn.q_proj", "weight") < scales("self_attn.o_proj", "weight")
    assert library_values(out)[key][-1, -1] == pytest.approx(50, 0.2)


def query_adapter(directory):
    """It raises the peak of one q_proj, and leaves k_proj and v_proj alone."""
    factors = {
        LAYER + "self_attn.q_proj.lora_A.weight": np.eye(4, 256, dtype=np.float32),
        LAYER + "self_attn.q_proj.lora_B.weight": np.eye(256, 4, dtype=np.float32),
    }
    return ["--lora", write_adapter(directory, factors, r=4, lora_alpha=16)]


@pytest.mark.parametrize("evidence", [[], CALIBRATE])
def test_an_nvfp4_source_comes_to_share_its_global_scales(sources, tmp_path, evidence):
    choices, query = [*COMPRESSED, "--preset=nvfp4a16"], LAYER + "self_attn.q_proj"
    base = convert(sources["qwen3_moe"], tmp_path / "base", *choices)
    lora = query_adapter(tmp_path / "adapter")
    directory = convert(base, tmp_path / "directory", "--preset=nvfp4a16", *lora)
    before = library_values(base)
    for index, (source, options) in enumerate([(base, lora), (directory, [])]):
        out = convert(source, tmp_path / str(index), *choices, *options, *evidence)
        written, after = load_file(out / "model.safetensors"), library_values(out)
        scales = {written[f"{LAYER}self_attn.{x}_proj.weight_global_scale"].item() for x in "qkv"}
        assert len(scales) == 1
        for name in before:
            if re.match(LAYER + "self_attn.[kv]_proj", name):
                assert np.linalg.norm(after[name] - before[name]) < np.linalg.norm(before[name]) / 8
            elif not name.startswith(query):
                assert np.array_equal(after[name], before[name]), name


@pytest.mark.parametrize("target", [COMPRESSED, MLX])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_budget_bounds_all_the_files(sources, tmp_path, family, target):
    source = sources[family]
    low, high = (
        tool_json("convert", source, tmp_path / "out", *target, "--dry-run", "--preset", preset)
        for preset in ("w4a16", "w8a16")
    )
    budget = (low["file_bytes"] + high["file_bytes"]) // 2
    result = tool_json("convert", source, tmp_path / "out", *target, "--target-size", budget)
    size = sum(map(len, contents(tmp_path / "out").values()))
    assert size == result["file_bytes"] <= budget
    # All of a mixture's experts take one step together for transformers.
    assert size > (0.9 if (family, target) == ("qwen3_moe", COMPRESSED) else 0.98) * budget
    chosen = {tensor["name"]: tensor["encoding"] for tensor in result["tensors"]}
    assert len(set(chosen.values())) > 2 or "moe" in family
    groups = [rf".*\.{layer}\.{modules}.*" for layer in (0, 1) for modules in FUSED]
    for group in [*groups, ".*experts.*"] if target == COMPRESSED else []:
        assert len({kind for name, kind in chosen.items() if re.fullmatch(group, name)}) <= 1


@pytest.mark.parametrize(("target", "preset"), [(COMPRESSED, "w4a16"), (MLX, "w8a16")])
def test_a_saved_budget_repeats(sources, tmp_path, target, preset):
    source, recipe = sources["llama"], tmp_path / "recipe.json"
    first = convert(source, tmp_path / "first", *target, "--target-bits=9", "--save-recipe", recipe)
    for index, options in enumerate([[], ["--preset", preset]]):
        again = convert(source, tmp_path / str(index), *target, "--recipe", recipe, *options)
        assert contents(again) == contents(first)


@pytest.mark.parametrize("bits", [15.9, 16, 20])
def test_a_large_budget_leaves_experts_their_codes(sources, tmp_path, bits):
    chosen = encodings(sources["qwen3_moe"], tmp_path / "out", *COMPRESSED, "--target-bits", bits)
    assert {kind for name, kind in chosen.items() if ".experts." in name} == {"int8:g32:bf16"}


def test_a_mixture_that_transformers_would_misread_is_named(sources, tmp_path):
    arguments = [sources["qwen3_moe"], tmp_path / "out", *COMPRESSED, "--dry-run"]
    assert "drops the global scales" in tool("convert", *arguments, "--preset=nvfp4a16").stderr
    assert "transformers" not in tool("convert", *arguments, "--preset=w4a16-asym").stderr


def test_an_export_refuses_fused_projections_with_two_global_scales(sources, tmp_path):
    model = convert(sources["llama"], tmp_path / "model", *COMPRESSED, "--preset=nvfp4a16")
    tensors = load_file(model / "model.safetensors")
    name = LAYER + "self_attn.k_proj.weight_global_scale"
    write_weights(model, tensors | {name: 2 * tensors[name]})
    assert (
        "another global scale"
        in tool("export", model, tmp_path / "out", *COMPRESSED, code=3).stderr
    )


def test_scales_for_inputs_are_not_compared_as_weights(sources, tmp_path):
    options = [*COMPRESSED, "--preset=nvfp4", *CALIBRATE]
    first = convert(sources["llama"], tmp_path / "first", *options)
    second = convert(first, tmp_path / "second", *options, "--max-tokens=32")
    name = LAYER + "mlp.down_proj.input_global_scale"
    assert len({load_file(m / "model.safetensors")[name].item() for m in (first, second)}) == 2
    tool("verify", second, "--source", first, "--min-sqnr=100")


def test_a_rule_takes_fused_projections_along(sources, tmp_path):
    options = [*COMPRESSED, "--rule=*.0.self_attn.v_proj.weight=int8:g64"]
    chosen = encodings(sources["llama"], tmp_path / "out", *options)
    assert {chosen[f"{LAYER}self_attn.{x}_proj.weight"] for x in "qkv"} == {"int8:g64:bf16"}
    assert chosen[LAYER + "self_attn.o_proj.weight"] == "int4:g128:sym:bf16"
    stderr = tool("convert", sources["llama"], tmp_path / "out", *options).stderr
    assert "2 of the matrices follow the rule of another" in stderr


def test_the_way_to_keep_a_quantized_sources_values(sources, tmp_path):
    source = convert(sources["llama"], tmp_path / "source", "--preset=int8")
    stderr = tool("convert", source, tmp_path / "out", *COMPRESSED, "--dry-run").stderr
    advised = re.search(r"the encoding (\S+) would change no value", stderr)[1]
    exact = library_values(convert(source, tmp_path / "out", *COMPRESSED, f"--rule=*={advised}"))
    assert np.array_equal(exact[UP], library_values(source)[UP])


def test_groups_narrow_to_the_width(tmp_path):
    source = write_portable(tmp_path / "source", "llama", intermediate_size=176)
    chosen = encodings(source, tmp_path / "out", *COMPRESSED)
    assert chosen[UP] == "int4:g64:sym:bf16"
    assert chosen[LAYER + "mlp.down_proj.weight"] == "bf16"
    assert "176" not in tool("convert", source, tmp_path / "fp4", "--preset=nvfp4a16").stderr
    assert "176 wide" in tool("convert", source, tmp_path / "mx", "--preset=mxfp4a16").stderr


@pytest.mark.parametrize(("target", "part"), [(COMPRESSED, "weight_scale"), (MLX, "scales")])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scales_have_the_models_type(tmp_path, target, part, dtype):
    source = write_wide(tmp_path / "source", "llama")
    config = (source / "config.json").read_text()
    (source / "config.json").write_text(config.replace("bfloat16", dtype))
    out = convert(source, tmp_path / "out", *target)
    assert load_file(out / "model.safetensors")[UP.replace("weight", part)].dtype.name == dtype
    assert_same_values(out, twin_directory(source, tmp_path / "directory", target))


def test_mlxs_eight_bits_come_through_unchanged(sources, tmp_path):
    first = convert(sources["llama"], tmp_path / "first", *MLX, "--preset=int8")
    assert read_json(first / "config.json")["quantization"]["bits"] == 8
    assert_same_values(convert(first, tmp_path / "again", *MLX, "--preset=int8"), first)
    export(first, tmp_path / "exported", "mlx")
    assert_same_values(tmp_path / "exported", first)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", [*COMPRESSED, "--preset=w4a16-asym", "--rule=*.o_proj.*=int8"]),
        ("llama", [*COMPRESSED, "--preset=fp8-dynamic", "--rule=*.mlp.*=int4"]),
        ("qwen3_moe", [*COMPRESSED, "--preset=nvfp4", "--kv-cache=fp8"]),
        ("qwen3_moe", [*MLX, "--rule=*.o_proj.*=mxfp4", "--rule=*.q_proj.*=int3"]),
    ],
)
def test_calibration_resumes_to_the_same_bytes(sources, tmp_path, family, options):
    source, out = sources[family], tmp_path / "out"
    options = [*options, *CALIBRATE, "--shard-size", "300KB", "--threads", 1]
    writes = count_calls("write", source, tmp_path / "whole", *options)
    faulty_convert(f"write {writes * 2 // 3} 9", source, out, *options, code=-signal.SIGKILL)
    assert not out.exists()
    assert 0 < tool_json("convert", source, out, *options)["resumed_files"] < 3
    assert contents(out) == contents(tmp_path / "whole")


def test_calibration_resumes_after_nvfp4_was_encoded_again(sources, tmp_path):
    base = convert(sources["qwen3_moe"], tmp_path / "base", *COMPRESSED, "--preset=nvfp4a16")
    tensors, out = load_file(base / "model.safetensors"), tmp_path / "out"
    tensors[LAYER + "self_attn.v_proj.weight_global_scale"] *= 1.3
    save_file(tensors, base / "model.safetensors")
    options = [*COMPRESSED, "--preset=nvfp4", *CALIBRATE, "--threads", 1]
    writes = count_calls("write", base, tmp_path / "whole", *options)
    faulty_convert(f"write {writes * 2 // 3} 9", base, out, *options, code=-signal.SIGKILL)
    assert tool_json("convert", base, out, *options)["resumed_files"]
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["write", "sync", "rename"])
def test_a_kill_leaves_the_old_model_or_the_new(sources, tmp_path, kind):
    source, out = sources["llama"], tmp_path / "parent" / "out"
    old = contents(convert(source, tmp_path / "old", *COMPRESSED, "--preset=w8a16"))
    arguments = [source, out, *COMPRESSED, "--force", "--threads", 1]
    shutil.copytree(tmp_path / "old", out)
    calls = count_calls(kind, *arguments)
    new = contents(out)
    for call in sorted({1, calls // 2 + 1, calls - 1 or 1, calls}):
        shutil.rmtree(out.parent)
        shutil.copytree(tmp_path / "old", out)
        faulty_convert(f"{kind} {call} 9", *arguments, code=-signal.SIGKILL)
        assert contents(out) in (old, new), call
        tool("convert", *arguments)
        assert contents(out) == new and list(out.parent.iterdir()) == [out], call


def test_a_rerun_counts_the_room_that_its_shards_have(tmp_path):
    source = write_wide(tmp_path / "source", "llama")
    options = ["--to", "mlx", "--threads", 1]
    writes = count_calls("write", source, tmp_path / "whole", *options)
    size = sum(map(len, contents(tmp_path / "whole").values()))
    command = '"$1" "$2" "$0/model" --to mlx --threads 1'
    script = f'! FAULT="write {writes * 2 // 3} 9" {command} && {command} --json'
    faulty = BUILD / "tests" / "faulty_convert"
    result = on_tmpfs(tmp_path / "disk", size * 6 // 5, script, faulty, source)
    assert json.loads(result.stdout)["resumed_files"]


@pytest.mark.parametrize("target", [COMPRESSED, MLX])
def test_a_rerun_knows_its_own_files(tmp_path, target):
    source, out = write_wide(tmp_path / "source", "llama"), tmp_path / "out"
    arguments = [source, out, *target]
    first, second = tool_json("convert", *arguments), tool_json("convert", *arguments)
    assert second["was_finished"] and not first["was_finished"]
    assert by_name(second["tensors"]) == by_name(first["tensors"])
    assert second["file_bytes"] == first["file_bytes"]
    assert "this recipe" in tool("convert", *arguments, "--method=rtn", code=3).stderr

    flip(out / "model.safetensors", (out / "model.safetensors").stat().st_size - 100)
    assert "model.safetensors: damaged" in tool("verify", out, code=1).stderr
    assert "model.safetensors has changed" in tool("convert", *arguments, code=3).stderr
    tool("convert", *arguments, "--force")
    tool("verify", out)

    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {UP: -tensors[UP]}, source / "model.safetensors")
    assert "have changed" in tool("convert", *arguments, code=3).stderr
    (out / "notes.txt").write_text("mine")
    assert "notes.txt" in tool("convert", *arguments, "--force", code=3).stderr


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "mamba2", "hidden_size": 64, "expand": 2}, "intermediate_size"),
        ({"model_type": "gpt_bigcode", "n_embd": 64, "n_inner": None}, "n_inner"),
    ],
)
def test_a_size_that_only_mlx_lm_needs_is_no_difference(tmp_path, config, key):
    source = tmp_path / "source"
    source.mkdir()
    save_file({UP: np.ones((64, 64), np.float32)}, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config))
    out = convert(source, tmp_path / "out", *MLX)
    tool("verify", out, "--source", source)
    (out / "config.json").write_text(json.dumps(read_json(out / "config.json") | {key: 96}))
    assert key in tool("verify", out, "--source", source, code=1).stderr


def test_a_refusal_names_the_tool_that_has_the_way_out(tmp_path):
    narrow = write_portable(tmp_path / "narrow", "qwen3_moe", moe_intermediate_size=48)
    for source, target in [(narrow, COMPRESSED), (write_portable(tmp_path / "gpt2", "gpt2"), MLX)]:
        stderr = tool("convert", source, tmp_path / "out", *target, code=3).stderr
        assert "requant-export --to hf" in stderr


@pytest.mark.parametrize(("preset", "rounds"), [("fp8-dynamic", True), ("w8a16", False)])
def test_the_summary_says_whether_inputs_were_rounded(sources, tmp_path, preset, rounds):
    out = convert(sources["llama"], tmp_path / "out", *COMPRESSED, "--preset", preset)
    words = [out, "--source", sources["llama"], "--text", *CALIBRATE[1:], "--no-ranking"]
    assert ("the weights alone" not in tool("verify", *words).stdout) == rounds
    assert tool_json("verify", *words)["model"].get("rounds_activations", False) == rounds


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("deepseek_v3", "latent attention"),
        ("gemma4", "num_kv_shared_layers"),
        ("gemma4_unified", "attention_k_eq_v"),
        ("phi3", "one projection"),
    ],
)
def test_a_cache_without_scales_is_neither_written_nor_called_measured(tmp_path, family, words):
    source, out = write_portable(tmp_path / "source", family), tmp_path / "out"
    options = [*COMPRESSED, "--preset=fp8-dynamic"]
    refusal = tool("convert", source, out, *options, "--kv-cache=fp8", *CALIBRATE, code=2)
    assert words in refusal.stderr
    assert not out.exists()

    config = read_json(convert(source, out, *options) / "config.json")
    config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8}
    (out / "config.json").write_text(json.dumps(config))
    tensors = load_file(out / "model.safetensors")
    for name in [name for name in tensors if re.search(r"\.[kv]_proj.weight$", name)]:
        tensors[name.replace("proj.weight", "scale")] = np.ones(1, np.float32)
    save_file(tensors, out / "model.safetensors")
    report = tool_json("verify", out, "--source", source, "--text", *CALIBRATE[1:], "--no-ranking")
    assert any("activations" in gap for gap in report["not_measured"])


@pytest.mark.parametrize(
    ("family", "preset"), [("llama", "w4a16"), ("qwen3_moe", "w4a16"), ("qwen3_moe", "w8a16")]
)
def test_advice_counts_all_that_a_rule_takes_along(sources, tmp_path, family, preset):
    source, choices = sources[family], [*COMPRESSED, "--preset", preset]
    out = convert(source, tmp_path / "out", *choices)
    found = tool_json("verify", out, "--source", source, "--text", *CALIBRATE[1:])["model"]

    def size(*rules):
        plan = tool_json("convert", source, tmp_path / "next", *choices, *rules, "--dry-run")
        return sum(tensor["bytes"] for tensor in plan["tensors"])

    rules = [f"--rule={advice['rule']}" for advice in found["advice"]]
    promised = sum(advice["added_bytes"] for advice in found["advice"])
    assert rules and size(*rules) - size() == pytest.approx(promised, 0.01)


def test_advice_is_what_the_target_holds(sources, tmp_path):
    source, out = sources["llama"], tmp_path / "out"
    convert(source, out, *COMPRESSED)
    report = tool_json("verify", out, "--source", source, "--text", *CALIBRATE[1:])
    rules = [f"--rule={advice['rule']}" for advice in report["model"]["advice"]]
    assert rules and all(re.search("=(int8|int4.*sym)", rule) for rule in rules)
    convert(source, tmp_path / "better", *COMPRESSED, *rules)


@pytest.mark.parametrize(
    ("destination", "options", "words"),
    [
        ("out", [*COMPRESSED, "--preset=nvfp4"], "nvfp4a16 needs no text"),
        ("out", [*COMPRESSED, "--preset=Q4_K_M"], "--preset w4a16"),
        ("out", [*COMPRESSED, "--rule=*.mlp.*=int3"], "'*.mlp.*=int4:g128:sym'"),
        ("out", [*COMPRESSED, "--kv-cache=fp8"], "--calibrate"),
        ("out", [*COMPRESSED, "--compress"], "--compress"),
        ("out", [*MLX, "--preset=nvfp4a16"], "MLX cannot hold"),
        ("out", [*MLX, "--kv-cache=fp8", *CALIBRATE], "--to compressed-tensors"),
        ("out", [*MLX, "--modelfile"], "--to gguf"),
        ("out.gguf", MLX, "writes a directory"),
        ("out.gguf", ["--preset=w4a16"], "--preset Q4_K_M"),
    ],
)
def test_usage(sources, tmp_path, destination, options, words):
    result = tool("convert", sources["llama"], tmp_path / destination, *options, code=2)
    assert words in result.stderr
    assert not list(tmp_path.iterdir())
