"""Each architecture that transformers has comes back from a conversion as the model that it was,
and its tensors get the roles of the modules that they belong to.

`make stress` takes them all, and PYTEST_FLAGS="-k '[a or [b'" those that start with a or b.
"""

import re
import shutil

import numpy as np
import pytest
from checkpoints import (
    convert,
    export,
    library_values,
    read_json,
    sqnr_db,
    update_json,
    write_tensors,
)
from programs import SANITIZED, STRESS, tool, tool_json
from quantized import fp4, listing
from safetensors.numpy import load_file

from fixtures.tiny_gguf import write_gguf
from fixtures.tiny_models import write_json

pytestmark = pytest.mark.slow

AWKWARD = [
    *("gemma4", "qwen3_vl_moe", "llama4", "gpt_oss", "gpt2", "granitemoehybrid", "qwen3_next"),
    *("mixtral", "aria", "dbrx", "florence2", "qwen2_vl"),
]
NEED_TIMM = ["fast_vlm", "gemma3n", "perception_lm"]
# transformers draws weights at random even when it loads its own save of these.
NOT_RELOADED = ["shieldgemma2"]


def architectures():
    if not STRESS or SANITIZED:
        return AWKWARD
    from fixtures.architectures import ARCHITECTURES

    return [name for name in ARCHITECTURES if name not in NEED_TIMM]


def save_small(architecture, directory):
    # Imported here, since it takes seconds and the sanitizer pass has no use for it.
    from fixtures.architectures import write_small

    return write_small(architecture, directory)


@pytest.fixture(scope="module", params=architectures())
def saved(request, tmp_path_factory):
    """A model, and the directory that transformers saved it in."""
    directory = tmp_path_factory.mktemp("architecture")
    yield save_small(request.param, directory), directory
    shutil.rmtree(directory)


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def stored(directory):
    return load_file(directory / "model.safetensors")


def assert_same_tensors(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor, name, strict=True)


def assert_same_logits(directory, model):
    from fixtures.architectures import logits_of

    loaded = type(model).from_pretrained(directory, experts_implementation="eager")
    np.testing.assert_allclose(logits_of(loaded), logits_of(model), rtol=1e-4, atol=1e-5)


def test_round_trip(saved, scratch):
    model, source = saved
    export(convert(source, scratch / "kept", "--rule", "*=keep"), scratch / "hf", "hf")
    assert_same_tensors(stored(scratch / "hf"), stored(source))
    if model.config.model_type not in NOT_RELOADED:
        assert_same_logits(scratch / "hf", model)


def test_a_directory_without_records_gets_the_usual_names(saved, scratch):
    """As release 0.1.0 wrote them. It turned no matrix and added no prefix, so such tensors
    keep their records here."""
    _, source = saved
    path = convert(source, scratch / "kept", "--rule", "*=keep") / "manifest.json"
    manifest = read_json(path)
    for name, entry in manifest["tensors"].items():
        record = entry["stored"]
        if not record.get("transposed") and name != f"model.{record.get('name')}":
            del entry["stored"]
    write_json(path, manifest)
    export(scratch / "kept", scratch / "hf", "hf")
    assert_same_tensors(stored(scratch / "hf"), stored(source))


def origins(model, tensors):
    """Finds each matrix among the parameters by its random values. Gives the parameter's name,
    and the axis of it, from the last, that the matrix's rows lie along."""
    parameters = [(n, p.detach().numpy()) for n, p in model.named_parameters() if p.ndim in (2, 3)]
    starts = np.cumsum([0, *(values.size for _, values in parameters)])
    everything = np.concatenate([values.ravel() for _, values in parameters])
    order = everything.argsort()
    everything = everything[order]
    for name, tensor in tensors.items():
        if tensor.ndim not in (2, 3) or min(tensor.shape[-2:]) < 2:
            continue
        first, *rest = tensor.reshape(-1, tensor.shape[-1])[0, :4]
        for place in order[
            everything.searchsorted(first) : everything.searchsorted(first, "right")
        ]:
            owner = starts.searchsorted(place, "right") - 1
            parameter, values = parameters[owner]
            at = np.unravel_index(place - starts[owner], values.shape)
            for axis in range(-values.ndim, 0):
                line = values[(*at[:axis], slice(None), *at[values.ndim + axis + 1 :])]
                if np.isin(rest, line).all():
                    yield name, parameter, axis


def input_axis(module, parameter):
    """Where transformers multiplies by the parameter as it lies, its inputs come first."""
    kind, leaf = type(module).__name__, parameter.rpartition(".")[2]
    inputs_first = (
        kind in ("Conv1D", "Llama4TextExperts")
        or getattr(module, "is_transposed", False)
        or (kind, leaf) == ("DbrxExpertGLU", "w2")
        or leaf == "mm_input_projection_weight"
    )
    return -2 if inputs_first else -1


def test_roles(saved, scratch):
    from torch import nn

    model, source = saved
    plan = tool_json("convert", source, scratch / "out", "--preset", "int4", "--dry-run")
    encodings = {entry["name"]: entry["encoding"].partition(":")[0] for entry in plan["tensors"]}
    # A forget gate has an output for each channel, like any projection.
    routers = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if re.search("(Router|(?<!Forget)Gate|Gating)$", type(module).__name__)
    )
    found = [entry for entry in origins(model, library_values(source)) if entry[0] in encodings]
    assert found
    for name, parameter, axis in found:
        module = model.get_submodule(parameter.rpartition(".")[0])
        shape, encoding = model.get_parameter(parameter).shape, encodings[name]
        if parameter.startswith(routers):
            assert encoding == "f32", name
        elif isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            assert encoding != "int4", name
        elif type(module).__name__.endswith("Experts") and len(shape) == 3:
            assert encoding == "int4", name
        elif isinstance(module, nn.Linear) and min(shape) >= 32:
            assert encoding != "f32", name
        if encoding == "int4":
            assert axis == input_axis(module, parameter), name


def test_gates_and_position_tables(tmp_path):
    save_small("qwen3_next", tmp_path / "next")
    save_small("qwen3_vl", tmp_path / "vl")
    encodings = {}
    for name in ("next", "vl"):
        encodings |= listing(convert(tmp_path / name, tmp_path / f"{name}4", "--preset", "int4"))
    assert encodings["model.layers.0.linear_attn.in_proj_ba.weight"]["encoding"] == "f32"
    assert encodings["model.layers.0.linear_attn.in_proj_qkvz.weight"]["encoding"] == "int4:g64"
    assert encodings["model.visual.pos_embed.weight"]["encoding"] == "int8:g128"


def test_qwen3_vl_moe_as_it_was_released(tmp_path):
    """Its experts were [experts, in, out] then."""
    model = save_small("qwen3_vl_moe", tmp_path / "source")
    tensors = stored(tmp_path / "source")
    tensors |= {name: t.swapaxes(1, 2) for name, t in tensors.items() if ".experts." in name}
    write_tensors(tmp_path / "source", tensors)
    export(
        convert(tmp_path / "source", tmp_path / "kept", "--rule", "*=keep"), tmp_path / "hf", "hf"
    )
    assert_same_tensors(stored(tmp_path / "hf"), tensors)
    assert_same_logits(tmp_path / "hf", model)
    assert listing(tmp_path / "kept")["model.layers.0.mlp.experts.down_proj"]["shape"] == [
        4,
        64,
        96,
    ]


def test_experts_that_a_quantizer_took_apart_are_fused_again(tmp_path):
    model = save_small("qwen3_vl_moe", tmp_path / "source")
    tensors = stored(tmp_path / "source")
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, kind = name.rpartition(".")
        for number, matrix in enumerate(tensors.pop(name)):
            kinds = ["down"] if kind == "down_proj" else ["gate", "up"]
            for part, rows in zip(kinds, np.split(matrix, len(kinds)), strict=True):
                tensors[f"{prefix}.{number}.{part}_proj.weight"] = rows
    export(write_tensors(tmp_path / "source", tensors), tmp_path / "hf", "hf")
    assert_same_logits(tmp_path / "hf", model)


def test_gpt_oss_in_mxfp4_becomes_the_floats_that_transformers_makes(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tmp_path / "source"
    save_small("gpt_oss", source)
    tensors, expected = stored(source), stored(source)
    for name in [name for name in tensors if name.endswith("_proj")]:
        parts, _, _ = fp4(tensors.pop(name).swapaxes(1, 2), 32)
        blocks = tensors[f"{name}_blocks"] = parts["weight"].reshape(
            *parts["weight"].shape[:2], -1, 16
        )
        scales = tensors[f"{name}_scales"] = parts["weight_scale"]
        floats = convert_moe_packed_tensors(
            torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
        )
        expected[name] = floats.numpy()
    write_tensors(source, tensors)
    update_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    export(convert(source, tmp_path / "kept", "--rule", "*=keep"), tmp_path / "hf", "hf")
    assert_same_tensors(stored(tmp_path / "hf"), expected)


def through_mlx(architecture, directory, bits=None):
    """Gives transformers' model, which is in source/, and the directory that mlx-lm saved."""
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    model = save_small(architecture, directory / "source")
    config = read_json(directory / "source" / "config.json")
    # mlx-lm reads this from its older place.
    config["rope_theta"] = config.get("rope_parameters", {}).get("rope_theta")
    network, _ = load_model(directory / "source", model_config=config)
    if bits:
        network, config = quantize_model(network, config, 32, bits)
    save_model(directory / "mlx", network)
    save_config(config, directory / "mlx" / "config.json")
    return model, directory / "mlx"


@pytest.mark.parametrize("architecture", ["mixtral", "mamba"])
def test_mlx_layouts_are_undone(tmp_path, architecture):
    model, source = through_mlx(architecture, tmp_path)
    export(convert(source, tmp_path / "kept", "--rule", "*=keep"), tmp_path / "hf", "hf")
    assert_same_tensors(stored(tmp_path / "hf"), stored(tmp_path / "source"))
    assert_same_logits(tmp_path / "hf", model)


def test_mixtral_from_a_gguf(tmp_path):
    save_small("mixtral", tmp_path / "source")
    block = "model.layers.0.block_sparse_moe."
    expected = {name: t for name, t in stored(tmp_path / "source").items() if block in name}
    tensors = {"blk.0.ffn_gate_inp.weight": expected[f"{block}gate.weight"]}
    for kind, short in [("gate", "w1"), ("up", "w3"), ("down", "w2")]:
        matrices = [expected[f"{block}experts.{number}.{short}.weight"] for number in range(4)]
        tensors[f"blk.0.ffn_{kind}_exps.weight"] = np.stack(matrices)
    model = write_gguf(tmp_path / "model.gguf", tensors, {".expert_count": 4}, "llama")
    export(model, tmp_path / "hf", "hf")
    assert_same_tensors(stored(tmp_path / "hf"), expected)


def test_quantized_mlx_mixtral(tmp_path):
    _, source = through_mlx("mixtral", tmp_path, bits=4)
    export(source, tmp_path / "hf", "hf")
    ours, theirs = stored(tmp_path / "hf"), stored(tmp_path / "source")
    assert sorted(ours) == sorted(theirs)
    assert all(sqnr_db(theirs[name], ours[name]) > 18 for name in theirs if ".experts." in name)


@pytest.mark.parametrize(
    ("architecture", "word"),
    [("deepseek_v3", "embed_q"), ("granitemoe", "gate_proj"), ("gptj", "model.h.0")],
)
def test_other_mlx_layouts_are_refused(tmp_path, architecture, word):
    _, source = through_mlx(architecture, tmp_path)
    kept = convert(source, tmp_path / "kept", "--rule", "*=keep")
    assert word in tool("export", kept, tmp_path / "hf", "--to", "hf", code=3).stderr
    assert not (tmp_path / "hf").exists()
