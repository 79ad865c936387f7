"""Merged adapters against PEFT itself."""

import json
import warnings

import numpy as np
import pytest
from checkpoints import convert, read_json
from programs import tool, tool_json

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 83,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
TIED = SIZES | {"tie_word_embeddings": True}
GPT2 = {"vocab_size": 83, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 40}
# With a gate_up_proj that is square, so that no shape tells which way it lies.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "intermediate_size": 24}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
MODELS = {
    "llama": ("llama", SIZES),
    "tied": ("llama", TIED),
    "qwen2": ("qwen2", SIZES),
    "gpt2": ("gpt2", GPT2),
    "qwen3_moe": ("qwen3_moe", SIZES | EXPERTS | {"num_experts": 3}),
    "mixtral": ("mixtral", SIZES | EXPERTS | {"num_local_experts": 3}),
    "gpt_oss": ("gpt_oss", SIZES | EXPERTS | {"num_local_experts": 3, "intermediate_size": 48}),
    "llama4": (
        "llama4_text",
        SIZES | {"num_local_experts": 3, "intermediate_size": 24, "intermediate_size_mlp": 40},
    ),
    "granite": ("granitemoe", SIZES | EXPERTS | {"num_local_experts": 3}),
    "neox": ("gpt_neox", SIZES),
    "gemma3": ("gemma3", {"text_config": TIED, "vision_config": VISION, "mm_tokens_per_image": 4}),
}
ATTENTION = ["q_proj", "v_proj"]
TOKENS = list(range(3, 30))


def load(directory, rows=None, dtype="float32"):
    import transformers

    has_tower = "vision_config" in read_json(directory / "config.json")
    kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    model, problems = getattr(transformers, kind).from_pretrained(
        directory, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model.eval()


def shake(parameters, size):
    import torch

    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn_like(parameter)


def write_base(directory, name, dtype="float32"):
    import torch
    import transformers

    torch.manual_seed(0)
    family, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    kind = "AutoModelForImageTextToText" if "vision_config" in settings else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, dtype=dtype)
    shake(model.parameters(), 0.05)
    model.save_pretrained(directory)
    return directory


def train(model, directory, **settings):
    """PEFT starts an adapter at zero, so this moves all that it would train."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7} | settings)
        trained = peft.get_peft_model(model, config)
        shake((p for p in trained.parameters() if p.requires_grad), 0.1)
        trained.save_pretrained(directory)
    return trained.eval()


def merged_by_peft(model, adapter):
    import peft

    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()


def merged_by_us(base, *adapters, dtype="float32"):
    words = [word for adapter in adapters for word in ("--lora", adapter)]
    kept = convert(base, base.with_name("kept"), "--rule", "*=keep", *words)
    tool("export", kept, base.with_name("hf"), "--to", "hf")
    return load(base.with_name("hf"), dtype=dtype)


def assert_same_weights(ours, theirs, tolerance=2e-6):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        assert (ours[name] - expected).abs().max() <= tolerance * expected.abs().max(), name


def logits(model):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def case(name, model, rows=None, **settings):
    return pytest.param(model, rows, settings, id=name)


PATTERNS = {
    "rank_pattern": {"layers.0.self_attn.q_proj": 2, "^model.layers.1.*up_proj": 9, "proj": 1},
    "alpha_pattern": {"v_proj": 30, "layers.[01].mlp.(gate|down)_proj": 0.5, ".*_proj": 11},
}
ENDS = ["embed_tokens", "lm_head"]
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
FUSED = [f"mlp.{name}" for name in STACKS]


@pytest.mark.parametrize(
    ("model", "rows", "settings"),
    [
        case("plain", "llama", target_modules="all-linear"),
        case("patterns", "llama", target_modules="all-linear", **PATTERNS),
        case("rslora", "llama", target_modules="all-linear", use_rslora=True, **PATTERNS),
        case("dora", "llama", target_modules="all-linear", use_dora=True),
        case("some layers", "llama", target_modules=ATTENTION, layers_to_transform=[1]),
        case("embeddings", "llama", target_modules=ENDS),
        case("dora on embeddings", "llama", target_modules=ENDS, use_dora=True),
        case("grown embeddings", "llama", 90, target_modules=ENDS),
        case("all biases", "qwen2", target_modules=ATTENTION, bias="all"),
        case("own biases", "qwen2", target_modules=ATTENTION, bias="lora_only", lora_bias=True),
        case("saved", "llama", target_modules=ATTENTION, modules_to_save=["mlp", "norm"]),
        case("saved and grown", "llama", 90, target_modules=ATTENTION, modules_to_save=ENDS),
        case("shrunk", "llama", 70, target_modules=ATTENTION),
        case("tied", "tied", target_modules=ATTENTION),
        case("tied and grown", "tied", 90, target_modules=ATTENTION),
        case("tied, saved head", "tied", 90, target_modules=ATTENTION, modules_to_save=ENDS[1:]),
        case("tied, saved embedding", "tied", target_modules=ATTENTION, modules_to_save=ENDS[:1]),
        case(
            "kept tied",
            "tied",
            90,
            target_modules=ATTENTION,
            modules_to_save=ENDS[:1],
            ensure_weight_tying=True,
        ),
        case("fan_in_fan_out", "gpt2", **CONV1D),
        case("fan_in_fan_out, dora", "gpt2", use_dora=True, **CONV1D),
        case("gpt2 saved", "gpt2", 90, target_modules=["c_fc"], modules_to_save=["attn", "wte"]),
        case("experts", "qwen3_moe", target_modules="all-linear"),
        case("gate_up alone", "qwen3_moe", target_modules=[], target_parameters=FUSED[:1]),
        case("saved experts", "qwen3_moe", target_modules=ATTENTION, modules_to_save=["experts"]),
        case("single experts", "mixtral", target_modules="all-linear"),
        case("saved single experts", "mixtral", target_modules=ATTENTION, modules_to_save=["mlp"]),
        case("experts in, out", "gpt_oss", target_modules=ATTENTION, target_parameters=FUSED),
        case("saved in, out", "gpt_oss", target_modules=ATTENTION, modules_to_save=["experts"]),
        case("experts, A for B", "llama4", target_modules=[], target_parameters=STACKS),
        case("experts, renamed", "granite", target_modules=[], target_parameters=STACKS),
        case("head, renamed", "neox", target_modules=["dense", "lm_head"]),
        case("renamed and grown", "neox", 90, target_modules=["dense"]),
        case("tower", "gemma3", target_modules=[*ATTENTION, "patch_embedding"], use_dora=True),
    ],
)
def test_weights_are_pefts(tmp_path, model, rows, settings):
    base, adapter = write_base(tmp_path / "base", model), tmp_path / "adapter"
    trained = train(load(base, rows), adapter, **settings)
    ours, theirs = merged_by_us(base, adapter), merged_by_peft(load(base, rows), adapter)
    assert_same_weights(ours, theirs)
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings
    assert np.abs(logits(ours) - logits(trained)).max() < 1e-4
    assert np.abs(logits(ours) - logits(load(base, rows))).max() > 1e-2


@pytest.mark.parametrize(
    ("model", "rows", "settings"),
    [
        case("head", "tied", target_modules=["lm_head"]),
        case("embedding", "tied", 90, target_modules=["embed_tokens"]),
        case("both", "tied", target_modules=ENDS, use_dora=True),
        case("kept tied", "tied", target_modules=["embed_tokens"], ensure_weight_tying=True),
        case("gpt2", "gpt2", target_modules=["wte", "lm_head", "c_proj"]),
    ],
)
def test_lora_on_a_tied_matrix_gives_the_model_that_was_trained(tmp_path, model, rows, settings):
    """PEFT's own merge does so only once the base is untied."""
    import torch

    base, adapter = write_base(tmp_path / "base", model), tmp_path / "adapter"
    trained = train(load(base, rows), adapter, **settings)
    ours = merged_by_us(base, adapter)
    assert np.abs(logits(ours) - logits(trained)).max() < 1e-3
    assert ours.config.tie_word_embeddings == ("ensure_weight_tying" in settings)

    head = trained.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    head.weight = torch.nn.Parameter(head.weight.clone())
    with warnings.catch_warnings(action="ignore"):
        assert_same_weights(ours, trained.merge_and_unload())


def test_a_head_that_grew_alone_is_refused(tmp_path):
    base, adapter = write_base(tmp_path / "base", "neox"), tmp_path / "adapter"
    train(load(base, 90), adapter, target_modules=["lm_head"])
    message = tool("convert", base, tmp_path / "out", "--lora", adapter, code=3).stderr
    assert "leaves gpt_neox.embed_in.weight with 83" in message


def test_bf16_differs_by_no_more_than_rounding(tmp_path):
    base, adapter = write_base(tmp_path / "base", "llama", "bfloat16"), tmp_path / "adapter"
    train(load(base, dtype="bfloat16"), adapter, target_modules="all-linear")
    theirs = merged_by_peft(load(base, dtype="bfloat16"), adapter)
    assert_same_weights(merged_by_us(base, adapter, dtype="auto"), theirs, 2**-7)
    theirs.save_pretrained(tmp_path / "theirs")
    words = [tmp_path / "theirs", "--source", base, "--min-sqnr", 50]
    assert tool_json("verify", *words, "--lora", adapter)["ok"]
    assert not tool_json("verify", *words, code=1)["ok"]


def test_adapters_merge_in_turn(tmp_path):
    base, first, second = write_base(tmp_path / "base", "tied"), tmp_path / "a", tmp_path / "b"
    train(load(base), first, target_modules="all-linear", modules_to_save=["lm_head"])
    train(load(base), second, target_modules=ATTENTION, use_dora=True)
    theirs = merged_by_peft(merged_by_peft(load(base), first), second)
    assert_same_weights(merged_by_us(base, first, second), theirs)


def test_an_adapter_beside_its_base_is_what_transformers_loads(tmp_path):
    import transformers

    base = write_base(tmp_path / "base", "llama")
    train(load(base), base, target_modules=ATTENTION)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert np.abs(logits(merged_by_us(base)) - logits(theirs)).max() < 1e-4


@pytest.mark.parametrize("kind", ["IA3", "LoHa", "AdaLora", "PromptTuning"])
def test_other_kinds_are_refused_by_name(tmp_path, kind):
    import peft

    settings = {"AdaLora": {"total_step": 9}, "PromptTuning": {"num_virtual_tokens": 2}}.get(
        kind, {}
    )
    if kind != "PromptTuning":
        settings |= {"target_modules": ["down_proj"]}
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **settings)
    base, adapter = write_base(tmp_path / "base", "llama"), tmp_path / "adapter"
    peft.get_peft_model(load(base), config).save_pretrained(adapter)
    for words in ([adapter, tmp_path / "out"], [base, tmp_path / "out", "--lora", adapter]):
        assert f"kind {config.peft_type.value} " in tool("convert", *words, code=3).stderr
    alone = tool("convert", adapter / "adapter_model.safetensors", tmp_path / "out", code=3)
    assert "an adapter, not a model" in alone.stderr
