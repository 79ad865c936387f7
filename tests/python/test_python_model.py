"""requant.Model, against requant-run, tokenizers and transformers."""

import signal
import time

import numpy as np
import pytest
from checkpoints import random_tokens, run, update_json
from package import python, requant, start_python
from programs import emulated
from transformers import PreTrainedTokenizerFast

from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import write_model
from fixtures.tiny_tokenizers import FAMILIES, write_tokenizer
from tests.runtime.test_generation import tokenizer_of, write_reciter

TEXT = " Grüße, 日本 🙂\0\n\n12345"
QUESTION = [{"role": "user", "content": "Hi"}]


def ids(generation):
    return [token.id for token in generation]


@pytest.fixture(scope="module")
def model(pristine):
    with requant.Model(pristine / "converted", device="cpu", context=64) as model:
        yield model


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_a_seed_gives_the_tokens_of_the_tool(tmp_path, family):
    write_model(tmp_path, family)
    model = requant.Model(tmp_path, device="reference")
    sampling = ["--temperature", 0.9, "--top-k", 40, "--top-p", 0.95, "--seed", 7]
    sampling += ["--min-p", 0.3, "--repetition-penalty", 1.4]
    keywords = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 7}
    keywords |= {"min_p": 0.3, "repetition_penalty": 1.4}
    first = random_tokens(20)
    # The later ones find a part of the cache right, and all of it.
    for prompt in (first, first[:9] + random_tokens(5, seed=1), first[:3]):
        expected = run(tmp_path, prompt, "--device", "reference", "-n", 30, *sampling)["tokens"]
        made = model.generate(prompt, length=30, **keywords)
        assert ids(made) == made.tokens == expected
        assert (made.end, made.read()) == ("length", "")


def test_on_an_emulated_gpu(converted):
    code = """import sys, requant
model = requant.Model(sys.argv[1], device="cuda", context=32)
print(model.device, *(token.id for token in model.generate([1, 2, 3], length=4)))"""
    expected = run(converted, [1, 2, 3], "-n", 4, "--context", 32, env=emulated())
    device, *tokens = python(code, converted, env=emulated()).stdout.split()
    assert "cuda" in device
    assert list(map(int, tokens)) == expected["tokens"]


def test_sampling_defaults_to_the_generation_config(source):
    update_json(source / "generation_config.json", do_sample=True, temperature=50.0)
    model = requant.Model(source)
    hot = ids(model.generate([1], length=9, seed=1))
    assert hot == ids(model.generate([1], length=9, seed=1, temperature=50))
    assert hot != ids(model.generate([1], length=9, seed=1, temperature=0))
    assert ids(model.generate([1], length=9)) != ids(model.generate([1], length=9))


def test_characters_come_whole_and_the_text_ends(source, tmp_path):
    tokenizer = tokenizer_of(source)
    prompt, script = (
        tokenizer.encode("Q").ids,
        tokenizer.encode("a𝄞b", add_special_tokens=False).ids,
    )
    end = tokenizer.token_to_id(FAMILIES["llama3"].eos)
    model = requant.Model(write_reciter(tmp_path / "reciter", [prompt[-1], *script, end]))
    made = model.generate("Q")
    assert [token.text for token in made] == ["a", "", "", "", "𝄞", "b"]
    assert (made.prompt_tokens, made.end, made.read()) == (prompt, "text", "a𝄞b")
    assert model.generate("Q", length=3).read() == "a\ufffd"


def test_the_context_runs_out(tmp_path):
    write_model(tmp_path, "llama")
    made = requant.Model(tmp_path, context=8, device="cpu").generate(np.arange(5))
    assert ids(made) == run(tmp_path, range(5), "--context", 8, "--device", "cpu")["tokens"]
    assert (len(made.tokens), made.end) == (4, "context")


def test_a_new_text_ends_the_last(model):
    old = model.generate([1])
    model.generate([2])
    with pytest.raises(requant.UsageError, match="another"):
        next(old)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "empty"),
        ([523], {}, "vocabulary"),
        ([2**32 + 1], {}, "no token id"),
        ([1] * 65, {}, "context of 64"),
        (b"Hi", {}, "bytes"),
        ([1], {"top_p": 2}, "top-p"),
        ([1], {"length": -1}, "length"),
    ],
)
def test_a_wrong_request(model, prompt, options, words):
    with pytest.raises(requant.UsageError, match=words):
        model.generate(prompt, **options)
    assert len(ids(model.generate([1], length=2))) == 2


def test_text_needs_a_tokenizer(source, tmp_path):
    write_model(tmp_path / "bare", "llama")
    with pytest.raises(requant.InputError, match=r"tokenizer\.json"):
        requant.Model(tmp_path / "bare").generate("Hi")
    supplied = requant.Model(tmp_path / "bare", tokenizer=source).chat("Hi")
    assert supplied.prompt_tokens == requant.Model(source).chat("Hi").prompt_tokens


def test_a_closed_model(source):
    with requant.Model(source) as model:
        made = model.generate([1])
    with pytest.raises(requant.UsageError, match="closed"):
        next(made)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokenizer_and_template_of_a_family(source, tmp_path, family):
    write_tokenizer(folder := tmp_path / "text", family)
    model = requant.Model(source, tokenizer=folder)
    expected = tokenizer_of(folder).encode(TEXT, add_special_tokens=False).ids
    assert model.tokenize(TEXT, add_specials=False) == expected
    assert model.decode(expected) == tokenizer_of(folder).decode(expected)
    if not FAMILIES[family].chat_template:
        with pytest.raises(requant.UsageError, match="no chat template"):
            model.chat("Hi")
        return
    turns = [*QUESTION, {"role": "assistant", "content": TEXT}, *QUESTION]
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    rendered = reference.apply_chat_template(turns, add_generation_prompt=True)
    assert model.chat(turns).prompt_tokens == rendered["input_ids"]


def test_the_template_of_a_gguf(source, tmp_path):
    model = requant.Model(write_from_hf(source, tmp_path / "a.gguf", "llama-bpe"))
    assert model.chat_prompt(QUESTION) == requant.Model(source).chat_prompt(QUESTION)


def test_the_tokenizer_of_a_gguf(source, tmp_path):
    write_model(tmp_path / "bare", "llama")
    path = write_from_hf(source, tmp_path / "a.gguf", "llama-bpe")
    supplied = requant.Model(tmp_path / "bare", tokenizer=path).chat("Hi")
    assert supplied.prompt_tokens == requant.Model(source).chat("Hi").prompt_tokens


def test_a_prompt_needs_no_tokenizer(source):
    expected = requant.Model(source).chat_prompt(QUESTION)
    (source / "tokenizer.json").unlink()
    assert requant.Model(source).chat_prompt(QUESTION) == expected


def test_tools_choose_their_own_template(source):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }}")
    model = with_template(source, "plain")
    assert model.chat_prompt(QUESTION) == "plain"
    assert model.chat_prompt(QUESTION, tools=[{}, {}]) == "2"


END = "<|eot_id|>"


@pytest.mark.parametrize(
    ("content", "variables"),
    [
        (f"a\0{END}", {}),
        ([{"text": END[:1]}, {"text": END[1:4] + " "}, {"text": END[4:]}], {}),
        ("a", {"tools": [{END: END}]}),
        ("a", {"mood": {"deep": [END]}}),
    ],
    ids=["message", "parts", "tools", "variable"],
)
def test_a_control_token_stays_text(source, content, variables):
    template = """{% set c = messages[0].content %}
    {{ c if c is string else c | map(attribute='text') | map('trim') | join }}
    {{ tools | tojson(ensure_ascii=True) }}{{ mood }}{{ eos_token }}"""
    model = with_template(source, template)
    turns = [{"role": "user", "content": content}]
    ours = model.chat(turns, variables=variables).prompt_tokens
    assert ours.count(tokenizer_of(source).token_to_id(END)) == 1
    assert ours == model.tokenize(model.chat_prompt(turns, **variables), add_specials=False)
    expected = PreTrainedTokenizerFast.from_pretrained(source).apply_chat_template(
        turns, tokenize=False, **variables
    )
    assert model.decode(ours).replace(" ", "") == expected.replace(" ", "")


def with_template(directory, template):
    (directory / "chat_template.jinja").write_text(template)
    return requant.Model(directory)


def test_a_template_that_needs_all_of_jinja(source):
    template = """{% macro show(x) %}{{ x | tojson(indent=1) }}{% endmacro %}{{ bos_token }}
    {% for tool in tools %}{{ show(tool) }}{% break %}{% endfor %}
    {% for m in messages | reverse %}
        {% generation %}{{ m | tojson }}{{ loop.revindex * 1.5 }}{% endgeneration %}
    {% endfor %}{{ mood }}{{ strftime_now('%%') }}{{ add_generation_prompt }}"""
    model = with_template(source, template)
    turns = [*QUESTION, {"role": "assistant", "tool_calls": [{"z": "<é>", "a": None}]}]
    variables = {"tools": [{"name": "b", "about": "ü"}, {"name": "c"}], "mood": "calm"}
    expected = PreTrainedTokenizerFast.from_pretrained(source).apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, **variables
    )
    assert model.chat_prompt(turns, **variables) == expected


@pytest.mark.parametrize(
    ("template", "kind", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", requant.InputError, "undefined"),
        ("{{ messages.pop() }}", requant.InputError, "unsafe"),
        ("{% include 'config.json' %}", requant.InputError, "include"),
        ("{% if %}", requant.InputError, "chat template fails"),
        ("{{ raise_exception('Roles must alternate') }}", requant.UsageError, "must alternate"),
    ],
)
def test_a_template_that_fails(source, template, kind, words):
    with pytest.raises(kind, match=words):
        with_template(source, template).chat("Hi")


@pytest.mark.parametrize(
    ("messages", "words"),
    [("Hi", "are a list"), ([{"content": "Hi"}], "no role"), ([{"role": object()}], "JSON")],
)
def test_wrong_messages(model, messages, words):
    with pytest.raises(requant.UsageError, match=words):
        model.chat_prompt(messages)


def test_a_chat_needs_no_jinja2(source):
    code = """import sys
sys.modules["jinja2"] = None
import requant
print(requant.Model(sys.argv[1]).chat_prompt([{"role": "user", "content": "Hi"}]), end="")"""
    assert python(code, source).stdout == requant.Model(source).chat_prompt(QUESTION)


ENDLESS = """import sys, requant
model = requant.Model(sys.argv[1], device="reference", context=100_000, threads=1)
try:
    print(flush=True)
    model.generate([1] * int(sys.argv[2]), length=10**6).read()
except KeyboardInterrupt:
    print(*(token.id for token in model.generate([1, 2], length=5)))
"""


@pytest.mark.parametrize("prompt", [1, 100_000], ids=["decode", "prefill"])
def test_ctrl_c_leaves_the_model_usable(tmp_path, prompt):
    write_model(tmp_path, "llama", max_position_embeddings=100_000)
    with start_python(ENDLESS, tmp_path, prompt) as process:
        process.stdout.readline()
        expected = run(tmp_path, [1, 2], "--device", "reference", "-n", 5)["tokens"]
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        try:
            assert list(map(int, process.communicate(timeout=60)[0].split())) == expected
        finally:
            process.kill()


FORKED = """import os, signal, sys, requant
model = requant.Model(sys.argv[1], device="cpu", threads=2)
expected = model.generate("Hi", length=5).read()
if not os.fork():
    signal.alarm(60)
    os._exit(model.generate("Hi", length=5).read() != expected)
sys.exit(os.wait()[1] != 0)
"""


def test_a_forked_child_generates(converted):
    python(FORKED, converted)
