"""What a GGUF says besides weights, in both directions: templates, sampling, stops and pooling."""

import json
import re

import gguf
import numpy as np
import pytest
from checkpoints import ABSENT, convert, export, library_values, logits, read_json, update_json
from llama_tools import fields, llama_cpp_ids, llama_cpp_logits, needs_llama_cpp
from programs import execute, tool, tool_json
from tokenizers import Regex, Tokenizer, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from fixtures.portable_models import YARN, write_portable
from fixtures.tiny_gguf import tokenizer_metadata, translate, write_gguf
from fixtures.tiny_models import write_json
from fixtures.tiny_tokenizers import CORPUS, QWEN_PATTERN, write_tokenizer

TEXT = "What is the answer to the question? The ferry leaves the harbour at seven."
SAMPLING = "general.sampling."


@pytest.fixture
def qwen(tmp_path):
    return write_portable(tmp_path / "source", "qwen3")


def exported(source):
    export(source, source.parent / "out.gguf", "gguf", "--force")
    return source.parent / "out.gguf"


def refusal(source):
    message = tool("export", source, source.parent / "refused.gguf", code=3).stderr
    assert not (source.parent / "refused.gguf").exists()
    return message.replace(str(source.parent), "")


def written_by_the_package(source, extra):
    tensors, metadata, architecture = translate(source)
    metadata |= tokenizer_metadata(source, "qwen2", len(tensors["token_embd.weight"]))
    return write_gguf(source.parent / "theirs.gguf", tensors, metadata | extra, architecture)


def side_files(path):
    return convert(path, path.with_suffix(".converted"), "--force")


@pytest.mark.parametrize("place", ["folder", "list"])
def test_named_templates_go_both_ways(qwen, tmp_path, place):
    templates = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag-v1.5": "{{ 3 }}"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    if place == "list":
        update_json(qwen / "tokenizer_config.json", chat_template=listed)
    else:
        (folder := qwen / "additional_chat_templates").mkdir()
        for name, text in templates.items():
            file = qwen / "chat_template.jinja" if name == "default" else folder / f"{name}.jinja"
            file.write_text(text)
    writer = gguf.GGUFWriter(None, "qwen3")
    writer.add_chat_template(listed)
    theirs = {key: item.value for key, item in writer.kv_data[0].items() if "template" in key}
    theirs["tokenizer.chat_templates"].sort()
    assert {k: v for k, v in fields(exported(qwen)).items() if "template" in k} == theirs

    export(tmp_path / "out.gguf", tmp_path / "hf", "hf")
    found = {file.stem: file.read_text() for file in (tmp_path / "hf").rglob("*.jinja")}
    assert found == {"chat_template": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag_v1_5": "{{ 3 }}"}


def test_template_names_that_do_not_fit(qwen):
    twins = [{"name": name, "template": "x"} for name in ("default", "a-b", "a.b")]
    path = written_by_the_package(qwen, {"tokenizer.chat_template.../up": "x"})
    assert [file.name for file in side_files(path).rglob("*.jinja")] == ["chat_template.jinja"]
    update_json(qwen / "tokenizer_config.json", chat_template=twins)
    assert "named a_b" in refusal(qwen)


def test_a_processors_template_and_a_token_only_in_the_config(qwen):
    late = {"512": {"content": "<late>", "special": False, "normalized": False}}
    update_json(qwen / "tokenizer_config.json", chat_template=ABSENT, added_tokens_decoder=late)
    write_json(qwen / "chat_template.json", {"chat_template": "{{ 4 }}"})
    written = fields(exported(qwen))
    assert written["tokenizer.chat_template"] == "{{ 4 }}"
    assert written["tokenizer.ggml.tokens"][512:514] == ["<late>", "[PAD513]"]
    assert written["tokenizer.ggml.token_type"][512] == gguf.TokenType.USER_DEFINED


def test_sampling_goes_both_ways(qwen):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    settings |= {"repetition_penalty": 1.05, "penalty_last_n": -1, "suppress_tokens": [5, 6]}
    write_json(qwen / "generation_config.json", settings)
    path = exported(qwen)
    written = {k.removeprefix(SAMPLING): v for k, v in fields(path).items() if SAMPLING in k}
    expected = {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "penalty_repeat": 1.05}
    assert written == pytest.approx(expected | {"penalty_last_n": -1})
    assert settings.items() <= read_json(side_files(path) / "generation_config.json").items()


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({"do_sample": True, "temperature": 3.0, "top_k": 9}, 3),
        ({"do_sample": True}, 1),
        ({"do_sample": False, "temperature": 3.0}, 0),
        ({"temperature": 3.0}, 3),
        ({}, None),
    ],
)
def test_a_gguf_samples_as_its_source_does(qwen, settings, temperature):
    write_json(qwen / "generation_config.json", settings)
    path = exported(qwen)
    assert fields(path).get(SAMPLING + "temp") == temperature
    ours, theirs = (tool_json("run", m, "-p", "Hi", "-n", 12, "--seed", 1) for m in (path, qwen))
    assert ours["tokens"] == theirs["tokens"]


def test_sampling_that_is_no_number_is_refused(qwen):
    write_json(qwen / "generation_config.json", {"top_p": "high"})
    assert "generation_config.json: top_p must be a number" in refusal(qwen)


@needs_llama_cpp
def test_llama_cpp_stops_at_every_stop(qwen):
    vocabulary = Tokenizer.from_file(str(qwen / "tokenizer.json")).get_vocab()
    stops = [vocabulary["<|im_end|>"], vocabulary["<|endoftext|>"], 7, 9, 11, 13, 15]
    write_json(qwen / "generation_config.json", {"eos_token_id": stops})
    path = exported(qwen)
    log = execute(["llama-tokenize", "-m", path, "-p", "a", "--ids"], errors="replace").stderr
    assert {int(found) for found in re.findall(r"EOG token\s+= (\d+)", log)} == set(stops)
    assert read_json(side_files(path) / "generation_config.json")["eos_token_id"] == stops
    write_json(qwen / "generation_config.json", {"eos_token_id": [*stops, 17]})
    assert "8 tokens that end a reply" in refusal(qwen)


def test_a_model_without_a_stop_is_refused(qwen):
    """llama.cpp would stop at token 11."""
    update_json(qwen / "tokenizer_config.json", eos_token=ABSENT)
    for name in ("config.json", "generation_config.json"):
        update_json(qwen / name, eos_token_id=ABSENT)
    assert "eos_token_id" in refusal(qwen)


def test_every_role_that_stops_llama_cpp_is_read(qwen):
    roles = {"eot": 7, "eom": 9, "fim_pad": 11, "fim_rep": 13, "fim_sep": 15, "fim_pre": 17}
    keys = {f"tokenizer.ggml.{role}_token_id": number for role, number in roles.items()}
    out = side_files(written_by_the_package(qwen, keys))
    assert read_json(out / "generation_config.json")["eos_token_id"][1:-1] == [7, 9, 11, 13, 15]


def write_modules(source, pooling, *later):
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{n}", n) for n in later)]
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(steps)
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    write_json(source / "1_Pooling" / "config.json", pooling)
    return modules


@pytest.mark.parametrize(
    ("pooling", "later", "kind", "flag"),
    [
        ({"pooling_mode_lasttoken": True}, ["Normalize"], "LAST", "lasttoken"),
        ({"pooling_mode": "mean"}, [], "MEAN", "mean_tokens"),
        ({"pooling_mode": ["cls"]}, [], "CLS", "cls_token"),
    ],
)
def test_pooling_goes_both_ways(qwen, pooling, later, kind, flag):
    modules = write_modules(qwen, pooling, *later)
    path = exported(qwen)
    assert fields(path)["qwen3.pooling_type"] == gguf.PoolingType[kind]
    out = side_files(path)
    assert read_json(out / "modules.json") == modules
    config = read_json(out / "1_Pooling" / "config.json")
    assert [key for key, value in config.items() if value is True] == [f"pooling_mode_{flag}"]


@pytest.mark.parametrize(
    ("pooling", "later", "words"),
    [
        ({"pooling_mode_max_tokens": True}, [], "pools only"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, [], "pools only"),
        ({"pooling_mode": "mean", "include_prompt": False}, [], "pools only"),
        ({"pooling_mode": "mean"}, ["Dense"], "leave out sentence_transformers.models.Dense"),
    ],
)
def test_an_embedding_that_llama_cpp_would_not_give_is_refused(qwen, pooling, later, words):
    write_modules(qwen, pooling, *later)
    assert words in refusal(qwen)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        (YARN, {"attn_factor": 1.3}),
        (YARN, {"yarn_attn_factor": 1.9, "yarn_beta_fast": 2.0, "yarn_log_multiplier": 0.5}),
        (None, {"attn_factor": 1.3}),
    ],
)
def test_the_ropes_gain_is_llama_cpps(tmp_path, scaling, keys):
    source = write_portable(tmp_path / "source", "qwen3", rope_scaling=scaling)
    path = written_by_the_package(source, {f".rope.scaling.{k}": v for k, v in keys.items()})
    tokens, theirs = llama_cpp_logits(path, TEXT)
    assert np.abs(logits(path, tokens, "reference")[-1] - theirs).max() < 1e-3


def test_what_no_config_can_say_is_refused(qwen, refuse, tmp_path):
    keys = {".rope.scaling.attn_factor": 1.3, ".rope.scaling.factor": 2.0}
    refuse(written_by_the_package(qwen, keys), "attn_factor", "linear")
    tensors, metadata, _ = translate(qwen)
    tensors["output.bias"] = np.ones(523, np.float32)
    refuse(write_gguf(tmp_path / "a.gguf", tensors, metadata, "qwen2"), "output.bias")


def test_attention_that_is_not_causal_does_not_run_as_if_it_were(qwen):
    path = written_by_the_package(qwen, {".attention.causal": False})
    assert "is_causal" in tool("run", path, "-p", "Hi", code=3).stderr


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_ollamas_qwen35(tmp_path, family):
    source = write_portable(tmp_path / "source", family, tokenizer=False)
    tensors, metadata, architecture = translate(source)
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in tensors.items()}
    metadata[".attention.head_count_kv"] = [0, metadata[".attention.head_count_kv"], 0]
    metadata[".rope.dimension_sections"].pop()
    metadata |= {".ssm.v_head_reordered": True, "tokenizer.ggml.eos_token_ids": [7, 9]}
    path, tokens = write_gguf(tmp_path / "a.gguf", tensors, metadata, architecture), [*range(20)]
    expected = logits(source, tokens, "reference")
    assert np.abs(logits(path, tokens, "reference") - expected).max() < 1e-4
    export(path, tmp_path / "hf", "hf")
    assert library_values(tmp_path / "hf").keys() == library_values(source).keys()
    assert read_json(tmp_path / "hf" / "generation_config.json")["eos_token_id"] == [7, 9]

    write_gguf(path, tensors, metadata | {".ssm.v_head_reordered": False}, architecture)
    bias = library_values(path)["model.layers.0.linear_attn.dt_bias"]
    assert np.array_equal(bias, tensors["blk.0.ssm_dt"])


def change_tokenizer(source, change):
    document = read_json(source / "tokenizer.json")
    change(document)
    write_json(source / "tokenizer.json", document)


def split_by(source, *patterns):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_only])
    tokenizer.save(str(source / "tokenizer.json"))


def put_around_each_text(source, first, *last):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = [(token, tokenizer.token_to_id(token)) for token in (first, *last)]
    tokenizer.post_processor = TemplateProcessing([first, "$A", *last], special_tokens=ids)
    tokenizer.save(str(source / "tokenizer.json"))


def library_ids(source, text):
    return Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids


SEED_CODER = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1}|").replace(r"]+[\r\n]*", "\r\n]+")
DEEPSEEK_CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}"]


@needs_llama_cpp
@pytest.mark.parametrize("patterns", [[SEED_CODER], DEEPSEEK_CODER], ids=["seed", "deepseek"])
def test_other_splittings_give_llama_cpp_the_same_ids(qwen, patterns):
    split_by(qwen, *patterns)
    assert llama_cpp_ids(exported(qwen), CORPUS) == library_ids(qwen, CORPUS)


@needs_llama_cpp
def test_a_token_after_the_text_need_not_be_the_eos(qwen):
    """As in Qwen3-Embedding, whose embedding is that token's."""
    # llama-tokenize adds what follows a text only where something goes before it.
    put_around_each_text(qwen, "<|im_start|>", "<|endoftext|>")
    assert llama_cpp_ids(exported(qwen), TEXT) == library_ids(qwen, TEXT)
    put_around_each_text(qwen, "<|im_start|>", "<|endoftext|>", "<|im_end|>")
    assert "several tokens" in refusal(qwen)


def test_whole_words_are_refused_only_where_they_change_ids(qwen):
    change_tokenizer(qwen, lambda tokenizer: tokenizer["model"].update(ignore_merges=True))
    exported(qwen)
    change_tokenizer(qwen, lambda tokenizer: tokenizer["model"].update(merges=[]))
    assert "ignore_merges" in refusal(qwen)


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("qwen3", lambda t: t["pre_tokenizer"]["pretokenizers"].pop(0), "splits text"),
        ("qwen3", lambda t: t["added_tokens"][0].update(rstrip=True), "<|im_end|>"),
        ("qwen3", lambda t: t["added_tokens"][0].update(single_word=True), "single_word"),
        ("qwen3", lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("llama2", lambda t: t["model"].update(byte_fallback=False), "byte_fallback"),
        ("mistral", lambda t: t["pre_tokenizer"].update(split=True), "splitting"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(qwen, family, change, words):
    write_tokenizer(qwen, family)
    change_tokenizer(qwen, change)
    assert words in refusal(qwen)


def test_a_tokenizer_in_another_form_is_not_dropped(qwen):
    (qwen / "tokenizer.json").rename(qwen / "tokenizer.model")
    assert "convert_hf_to_gguf.py" in refusal(qwen)


@needs_llama_cpp
def test_mistrals_chat_gets_its_own_ids_in_llama_cpp(tmp_path):
    source = write_portable(tmp_path / "source", "mistral")
    chat, path = "[INST] Why?[/INST] the ferry</s>[INST]And?[/INST]", exported(source)
    assert llama_cpp_ids(path, chat) == library_ids(source, "<s>" + chat)[1:]
    assert llama_cpp_ids(path, " " + TEXT) == library_ids(source, TEXT)
    assert library_ids(side_files(path), TEXT + chat) == library_ids(source, TEXT + chat)
    update_json(source / "tokenizer_config.json", chat_template=ABSENT)
    assert llama_cpp_ids(exported(source), TEXT) == library_ids(source, TEXT)


@needs_llama_cpp
def test_a_folders_name_does_not_change_the_tokens(tmp_path):
    source = write_portable(tmp_path / "beats-Phi-3", "qwen3")
    text = "<|im_end|>\n a"
    assert llama_cpp_ids(exported(source), text) == library_ids(source, text)
