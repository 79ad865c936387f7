"""--source compares everything besides weights that changes what a model says."""

import json
import shutil

import gguf
import numpy as np
import pytest
from checkpoints import ABSENT, UP, convert, export, gaussian, read_json, update_json, write_tensors
from programs import tool, tool_json
from tokenizers import Tokenizer, models, normalizers

from fixtures.tiny_gguf import tokenizer_metadata, translate, write_from_hf, write_gguf
from fixtures.tiny_models import FAMILIES, write_json, write_model

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m['content'] }}{{ eos_token }}\n{% endfor %}"
    "{% if tools %}You have tools.{% endif %}"
)
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = FAMILIES["llama"]["rope_scaling"]


def failures(model, source):
    report = tool_json("verify", model, "--source", source, code=1)
    return [(failure["check"], failure["message"]) for failure in report["failures"]]


def assert_named(model, source, check, words):
    found = failures(model, source)
    assert any(kind == check and words in message for kind, message in found), found


def gaps(model, source):
    """Of a verification that passes."""
    report = tool_json("verify", model, "--source", source)
    assert report["ok"]
    return [gap for gap in report["not_measured"] if not gap.startswith("predictions")]


def copy(source):
    return shutil.copytree(source, source.with_name("model"))


def furnish(source):
    (source / "chat_template.jinja").write_text(TEMPLATE)
    eos = read_json(source / CONFIG)["eos_token_id"]
    write_json(source / GENERATION, SAMPLING | {"eos_token_id": [eos]})
    return source


@pytest.fixture
def source(source):
    return furnish(source)


def setting(file, **changes):
    return lambda model: update_json(model / file, **changes)


def text(file, content):
    def write(model):
        (model / file).parent.mkdir(exist_ok=True)
        (model / file).write_text(content)

    return write


def without(*patterns):
    return lambda model: [path.unlink() for pattern in patterns for path in model.glob(pattern)]


def tokenizer(edit):
    def change(model):
        content = read_json(model / TOKENIZER)
        edit(content)
        write_json(model / TOKENIZER, content)

    return change


def swap_tokens(content):
    vocabulary = content["model"]["vocab"]
    vocabulary |= {"Q": vocabulary["Z"], "Z": vocabulary["Q"]}


def split_digits_singly(content):
    pattern = content["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = pattern["Regex"].replace(r"\p{N}{1,3}", r"\p{N}")


def pooling(mode, *more):
    def write(model):
        kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in more}
        modules = [
            {"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()
        ]
        write_json(model / "modules.json", modules)
        text("1_Pooling/config.json", json.dumps(mode))(model)

    return write


MEAN, LAST = {"pooling_mode_mean_tokens": True}, {"pooling_mode_lasttoken": True}

# Each survives an export to any format.
CHANGES = {
    "rope base": (setting(CONFIG, rope_theta=10.0), "architecture", "rope_theta is 10, and 3000"),
    "no scaling": (setting(CONFIG, rope_scaling=None), "architecture", "rope_scaling"),
    "llama3": (
        setting(CONFIG, rope_scaling=LLAMA3 | {"factor": 2.0}),
        "architecture",
        "rope_scaling",
    ),
    "yarn": (setting(CONFIG, rope_scaling=YARN), "architecture", "attention_factor"),
    "epsilon": (setting(CONFIG, rms_norm_eps=1e-5), "architecture", "rms_norm_eps"),
    "context": (setting(CONFIG, max_position_embeddings=99), "architecture", "max_position"),
    "no tokenizer": (without("token*"), "tokenizer", "has none"),
    "vocabulary": (tokenizer(swap_tokens), "tokenizer", "is 'Z', and 'Q'"),
    "merges": (tokenizer(lambda t: t["model"]["merges"].pop()), "tokenizer", "merge"),
    "no bos": (tokenizer(lambda t: t.update(post_processor=None)), "tokenizer", "token 0 of"),
    "template": (text("chat_template.jinja", "{{ messages }}"), "chat-template", "line 1"),
    "a rare branch": (
        text("chat_template.jinja", TEMPLATE.replace("have", "lack")),
        "chat-template",
        "'lack tools.'",
    ),
    "named template": (
        text("additional_chat_templates/tool_use.jinja", "x"),
        "chat-template",
        "only the model has the chat template 'tool_use'",
    ),
    "stop": (setting(GENERATION, eos_token_id=[70]), "stop-tokens", "model stops at token 70"),
    "temperature": (
        setting(GENERATION, temperature=1.5),
        "sampling",
        "temperature is 1.5, and 0.7",
    ),
    "no sampling": (without(GENERATION), "sampling", "top_p is 1, and 0.8"),
    "penalty": (setting(GENERATION, repetition_penalty=1.3), "sampling", "repetition_penalty"),
    "pooling": (pooling(MEAN), "pooling", "pooling_mode"),
}
# These are of what only transformers' files say.
OWN_CHANGES = {
    "activation": (setting(CONFIG, hidden_act="gelu"), "architecture", "hidden_act"),
    "window": (setting(CONFIG, model_type="mistral", sliding_window=64), "architecture", "window"),
    "no config": (without(CONFIG), "architecture", "has none"),
    "splitting": (tokenizer(lambda t: t.update(normalizer={"type": "NFC"})), "tokenizer", "text"),
    "strip": (tokenizer(lambda t: t["added_tokens"][0].update(lstrip=True)), "tokenizer", "text"),
    "lower case": (
        tokenizer(lambda t: t.update(normalizer={"type": "Lowercase"})),
        "tokenizer",
        "Lowercase",
    ),
    "no decoder": (tokenizer(lambda t: t.update(decoder=None)), "tokenizer", "decoder is 'absent'"),
    "eos": (setting(TOKENIZER_CONFIG, eos_token="a"), "chat-template", "writes eos_token"),
    "greedy": (setting(GENERATION, do_sample=False), "sampling", "do_sample"),
    "beams": (setting(GENERATION, num_beams=4), "sampling", "num_beams"),
    "processor": (setting("preprocessor_config.json", size=9), "side-file", "preprocessor_config"),
}


@pytest.mark.parametrize("form", ["hf", "converted", "gguf"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_difference_is_named(source, tmp_path, name, form):
    change, check, words = CHANGES[name]
    change(model := copy(source))
    if form == "converted":
        model = convert(model, tmp_path / "converted")
    if form == "gguf":
        export(model, model := tmp_path / "model.gguf", "gguf")
    assert_named(model, source, check, words)


@pytest.mark.parametrize("name", OWN_CHANGES)
def test_a_difference_that_a_gguf_cannot_hold(source, name):
    change, check, words = OWN_CHANGES[name]
    change(model := copy(source))
    assert_named(model, source, check, words)


def test_exact_weights_and_sound_kernels_do_not_hide_a_difference(source, tmp_path):
    update_json((model := copy(source)) / CONFIG, rope_theta=10.0)
    export(model, tmp_path / "m.gguf", "gguf")
    words = [tmp_path / "m.gguf", "--source", source, "--min-sqnr", 60, "--kernels"]
    printed = tool("verify", *words, code=1).stdout.splitlines()
    assert printed[0] == "FAILED architecture: rope_theta is 10, and 3000 in the source"
    assert printed[-1] == "verdict: failed"


def test_a_stop_that_only_the_generation_config_loses(source):
    """Transformers stops at that file's ids alone."""
    eos = read_json(source / CONFIG)["eos_token_id"]
    update_json(source / GENERATION, eos_token_id=[70, eos])
    update_json((model := copy(source)) / GENERATION, eos_token_id=70)
    assert_named(model, source, "stop-tokens", f"source stops at token {eos}")


def test_other_spellings_of_the_same(source):
    model, config = copy(source), read_json(source / CONFIG)
    rope = LLAMA3 | {"rope_theta": config["rope_theta"]}
    update_json(model / CONFIG, rope_theta=ABSENT, rope_scaling=ABSENT, rope_parameters=rope)
    update_json(model / CONFIG, hidden_act="swish", attention_bias=False, use_cache=False, note="x")
    (model / "chat_template.jinja").unlink()
    respelt = TEMPLATE.replace("{{ m['content'] }}", '{{m["content"]}}{# a note #}')
    update_json(model / TOKENIZER_CONFIG, chat_template=respelt.replace("\n", "\r\n") + "\n")
    tokenizer(lambda t: t["model"].update(merges=[*map(" ".join, t["model"]["merges"])]))(model)
    update_json(model / GENERATION, num_beams=1, transformers_version="9", pad_token_id=0)
    update_json(model / GENERATION, eos_token_id=config["eos_token_id"])
    pooling(MEAN)(source)
    pooling({"pooling_mode": "mean"})(model)
    (model / "LICENSE").write_text("another")
    assert gaps(model, source) == gaps(source, model) == []


def exportable(tmp_path, family):
    # What llama.cpp asks of the families.
    settings = {"mlp_only_layers": [], "hidden_size": 144, "linear_key_head_dim": 40}
    write_model(tmp_path / "hf", family, tokenizer=True, **settings)
    return furnish(tmp_path / "hf")


@pytest.mark.parametrize("target", ["gguf", "mlx", "compressed-tensors", "hf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_our_exports_pass(tmp_path, family, target):
    source = exportable(tmp_path, family)
    update_json(source / GENERATION, repetition_penalty=1.1)
    text("additional_chat_templates/tool-use.jinja", "x")(source)
    export(convert(source, tmp_path / "int8", "--preset", "int8"), tmp_path / "out", target)
    assert gaps(tmp_path / "out", source) == gaps(source, tmp_path / "out") == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_as_llama_cpp_converts_it_passes(tmp_path, family):
    """The sampling keys come from the code that its converter calls."""
    source = exportable(tmp_path, family)
    update_json(source / GENERATION, repetition_penalty=1.1)
    tensors, metadata, architecture = translate(source)
    metadata |= tokenizer_metadata(source, "llama-bpe" if family == "llama" else "qwen2", 523)
    metadata["tokenizer.chat_template"] = TEMPLATE
    writer = gguf.GGUFWriter(None, architecture)
    gguf.Metadata.load(model_path=source).set_gguf_meta_model(writer)
    metadata |= {key: v.value for key, v in writer.kv_data[0].items() if ".sampling." in key}
    path = write_gguf(tmp_path / "m.gguf", tensors, metadata, architecture)
    lost = ["repetition_penalty, which only one of the two states"]
    assert gaps(path, source) == gaps(convert(path, tmp_path / "out"), source) == lost


def test_the_rope_base_that_only_mlx_lm_reads(source, tmp_path):
    export(source, tmp_path / "mlx", "mlx")
    update_json(tmp_path / "mlx" / CONFIG, rope_theta=10)
    assert_named(tmp_path / "mlx", source, "architecture", "rope_theta is 10,")


def test_a_ggufs_own_splitting(source, tmp_path):
    without(GENERATION, "*.jinja")(source)
    write_from_hf(source, tmp_path / "m.gguf", "gpt-2")
    assert_named(tmp_path / "m.gguf", source, "tokenizer", "of the text")
    write_from_hf(source, tmp_path / "m.gguf", "yet-to-come")
    [gap] = gaps(tmp_path / "m.gguf", source)
    assert "tokenizer" in gap and "yet-to-come" in gap
    tokenizer(swap_tokens)(source)
    assert_named(tmp_path / "m.gguf", source, "tokenizer", "in the GGUF")


def test_pooling_across_formats(source, tmp_path):
    pooling(LAST, "Normalize")(source)
    export(source, tmp_path / "m.gguf", "gguf")
    assert gaps(tmp_path / "m.gguf", source) == []
    pooling(LAST)(model := copy(source))
    assert_named(model, source, "pooling", "modules")
    pooling(MEAN, "Normalize")(source)
    assert_named(tmp_path / "m.gguf", source, "pooling", "'lasttoken', and 'mean'")


@pytest.fixture
def stranger(tmp_path):
    """A family that does not run, with a tokenizer that does not either."""
    source = write_tensors(tmp_path / "stranger", {UP: gaussian(8, 32)})
    language = {"model_type": "gemma3_text", "final_logit_softcapping": 30.0, "rope_theta": 1e6}
    language |= {"rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    config = {"model_type": "gemma3", "transformers_version": "4.50.0", "text_config": language}
    write_json(source / CONFIG, config | {"auto_map": {"AutoModel": "own.Own"}})
    pieces = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}, unk_token="[UNK]"))
    pieces.normalizer = normalizers.BertNormalizer(lowercase=True)
    pieces.save(str(source / TOKENIZER))
    write_json(source / TOKENIZER_CONFIG, {"do_lower_case": True})
    write_json(source / "preprocessor_config.json", {"image_mean": [0.5, 0.5, 0.5]})
    (source / "own.py").write_text("scale = 1")
    return source


def language(**changes):
    def change(model):
        merged = read_json(model / CONFIG)["text_config"] | changes
        update_json(
            model / CONFIG, text_config={k: v for k, v in merged.items() if v is not ABSENT}
        )

    return change


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        (
            language(final_logit_softcapping=5),
            "architecture",
            "text_config.final_logit_softcapping",
        ),
        (language(final_logit_softcapping=ABSENT), "architecture", "is not set, and 30"),
        (language(is_causal=False), "architecture", "is_causal"),
        (language(rope_theta=10), "architecture", "rope_theta is 10,"),
        (language(rope_scaling=None), "architecture", "'default', and 'linear'"),
        (tokenizer(lambda t: t["normalizer"].update(lowercase=False)), "tokenizer", "lowercase"),
        (
            tokenizer(lambda t: t["model"]["vocab"].update(a=2, **{"##b": 1})),
            "tokenizer",
            "vocab.a",
        ),
        (setting(TOKENIZER_CONFIG, do_lower_case=False), "tokenizer", "do_lower_case"),
        (without(TOKENIZER_CONFIG), "tokenizer", "do_lower_case"),
        (setting("preprocessor_config.json", image_mean=[0.5, 0.4, 0.5]), "side-file", "mean[1]"),
        (text("own.py", "scale = 2"), "side-file", "own.py"),
        (without("preprocessor*"), "side-file", "only the source has"),
    ],
)
def test_a_family_that_does_not_run(stranger, change, check, words):
    change(model := copy(stranger))
    assert_named(model, stranger, check, words)


def test_a_stranger_passes_its_own_conversion(stranger, tmp_path):
    converted = convert(stranger, tmp_path / "converted")
    for target in ("hf", "compressed-tensors"):
        export(converted, tmp_path / target, target)
    for model in (converted, tmp_path / "hf", tmp_path / "compressed-tensors"):
        assert gaps(model, stranger) == []


def test_keys_that_only_repeat_others(stranger):
    types = ["sliding_attention", "full_attention"] * 2
    language(layer_types=types, hidden_size=64, num_attention_heads=4, vocab_size=3)(stranger)
    language(sliding_window_pattern=2, head_dim=16)(model := copy(stranger))
    update_json(model / CONFIG, vocab_size=3)
    assert gaps(model, stranger) == []
    language(sliding_window_pattern=4)(model)
    assert_named(model, stranger, "architecture", "sliding_window_pattern")


def test_a_newer_transformers_saves_a_stranger_again(stranger):
    model = copy(stranger)
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    older = dict.fromkeys(["rope_theta", "rope_local_base_freq", "rope_scaling"], ABSENT)
    language(rope_parameters=rope, head_dim=256, attention_dropout=0.1, **older)(model)
    update_json(model / CONFIG, transformers_version="5.0.0", dtype="float16")
    assert gaps(model, stranger) == ["text_config.head_dim, which only one of the two states"]
    del rope["full_attention"]["factor"]
    language(rope_parameters=rope | {"full_attention": {"rope_theta": 1e6}})(model)
    assert_named(model, stranger, "architecture", "rope_type")


def test_a_newer_transformers_loses_no_key(stranger):
    language(final_logit_softcapping=ABSENT)(model := copy(stranger))
    update_json(model / CONFIG, transformers_version="5.0.0")
    assert_named(model, stranger, "architecture", "final_logit_softcapping")


def test_a_model_with_a_head_has_a_prefix_that_the_bare_one_lacks(tmp_path):
    weight, mask = gaussian(8, 32), np.ones((1, 1, 4, 4), np.float32)
    source = write_tensors(tmp_path / "bare", {"h.0.mlp.weight": weight, "h.0.attn.bias": mask})
    model = write_tensors(tmp_path / "whole", {"transformer.h.0.mlp.weight": weight})
    assert tool_json("verify", model, "--source", source)["tensors"][0]["exact"]


def test_two_ggufs_of_a_family_that_we_do_not_know(tmp_path):
    def write(name, **changes):
        metadata = {"gemma2.attn_logit_softcapping": 50.0, "general.name": name}
        metadata |= {"tokenizer.ggml.model": "t5", "tokenizer.ggml.tokens": ["a", "b"]} | changes
        return write_gguf(tmp_path / name, {"w": np.ones((2, 32), np.float32)}, metadata, "gemma2")

    source = write("source.gguf")
    assert gaps(write("same.gguf"), source) == []
    capped = write("capped.gguf", **{"gemma2.attn_logit_softcapping": 5.0})
    assert_named(capped, source, "architecture", "attn_logit_softcapping is 5, and 50")
    respelt = write("respelt.gguf", **{"tokenizer.ggml.tokens": ["b", "a"]})
    assert_named(respelt, source, "tokenizer", "tokenizer.ggml.tokens")


def test_what_only_images_meet(tmp_path):
    source = tmp_path / "source"
    rope = {"rope_type": "default", "mrope_section": [2, 2, 2]}
    write_model(source, "qwen3_5_text", rope_scaling=rope, vision_config={"patch_size": 16})
    update_json((model := copy(source)) / CONFIG, vision_config={"patch_size": 14})
    update_json(model / CONFIG, rope_scaling=rope | {"mrope_section": [4, 1, 1]})
    assert_named(model, source, "architecture", "vision_config.patch_size")
    assert_named(model, source, "architecture", "mrope_section[0]")


def test_rounded_activations_are_a_gap(source, tmp_path):
    export(convert(source, tmp_path / "fp8", "--preset", "fp8"), tmp_path / "out", "hf")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    update_json(tmp_path / "out" / CONFIG, quantization_config=settings)
    [gap] = gaps(tmp_path / "out", source)
    assert "activations" in gap


def test_a_source_that_says_less_is_a_gap(source, converted):
    without("*.json", "*.jinja")(source)
    assert [gap.split(",")[0] for gap in gaps(converted, source)] == [
        "the tokenizer and chat templates",
        "the config",
    ]
