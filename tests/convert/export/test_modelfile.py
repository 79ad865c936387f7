"""--modelfile, and chats in Ollama and llama-server against transformers' prompts."""

import json
import os
from pathlib import Path

import pytest
import servers
from programs import tool
from servers import needs_llama_server, needs_ollama

from fixtures.portable_models import write_portable
from fixtures.tiny_tokenizers import CHATML

SYSTEM = {"role": "system", "content": 'Be brief. Never write """ or {{ .Prompt }}.'}
TURNS = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "And of Italy?"},
]
CHATS = [TURNS[:1], TURNS, [SYSTEM, *TURNS[:1]], [SYSTEM, *TURNS], [SYSTEM, *TURNS[:2], *TURNS]]

# Each would end a Modelfile's value, start an action of Go's, or be dropped by Ollama's reader.
AWKWARD = r"""{{ '\"\"\"\nSYSTEM \"x\"\n{{ .System }}\\ \t\r\u00a0\u200d猫 \"\"\"' }}"""
DATED = "{{ strftime_now('%d %b %Y, %d %B %Y; %Y-%m-%d') }}"


def export(source, path, *options, **settings):
    return tool("export", source, path, "--modelfile", *options, **settings)


def reference(source):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source)


def their_prompt(tokenizer, messages):
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text, tokenizer.encode(text, add_special_tokens=False)


def settings_of(modelfile):
    lines = modelfile.read_text().splitlines()
    return [line.removeprefix("PARAMETER ") for line in lines if line.startswith("PARAMETER ")]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_it_has_the_stops_and_the_sampling(tmp_path):
    source = write_portable(tmp_path / "source", "gemma3")
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    export(source, tmp_path / "model.gguf")
    assert settings_of(tmp_path / "model.Modelfile") == [
        *('stop "<end_of_turn>"', 'stop "<eos>"'),  # the config lists only the second
        *("temperature 0.6", "top_k 20", "top_p 0.95", "repeat_penalty 1"),
    ]
    assert str(tmp_path) not in (tmp_path / "model.Modelfile").read_text()


def test_a_users_modelfile_is_kept_without_force(source, tmp_path):
    model, modelfile = tmp_path / "model.gguf", tmp_path / "model.Modelfile"
    export(source, model)
    ours = modelfile.read_text()
    model.unlink()
    export(source, model)  # over one that nobody has edited

    for text in (ours + "SYSTEM Be brief.\n", "FROM llama3\n"):
        model.unlink()
        modelfile.write_text(text)
        assert "model.Modelfile: exists" in export(source, model, code=3).stderr
        assert (modelfile.read_text(), model.exists()) == (text, False)
        export(source, model, "--force")
        assert modelfile.read_text() == ours


def test_a_name_cannot_add_a_line(source, tmp_path):
    assert "cannot hold this name" in export(source, tmp_path / "a\nSYSTEM b.gguf", code=3).stderr


def test_a_template_that_numbers_its_turns_is_left_to_ollama(source, tmp_path):
    numbered = "{% for turn in messages %}Round {{ loop.index }}: {{ turn.content }}{% endfor %}"
    (source / "chat_template.jinja").write_text(numbered)
    assert "has no TEMPLATE" in export(source, tmp_path / "model.gguf").stderr
    assert "\nTEMPLATE" not in (tmp_path / "model.Modelfile").read_text()


@pytest.mark.slow
@needs_ollama
@pytest.mark.parametrize(
    ("family", "template"),
    [
        *((family, None) for family in ("llama", "mistral", "gemma2", "gemma3", "smollm3")),
        *((family, None) for family in ("qwen2", "qwen3", "qwen3_5_text")),
        pytest.param("qwen2", AWKWARD + DATED + CHATML, id="awkward"),
    ],
)
def test_ollama_gives_transformers_prompts(ollama, tmp_path, family, template):
    changes = {"model_type": family, "max_position_embeddings": 512}
    if family == "smollm3":
        family, changes["rope_scaling"] = "llama", None  # it has Llama's tensors
    source = write_portable(tmp_path / "source", family, **changes)
    if template:
        (source / "chat_template.jinja").write_text(template)
    name = 'my "model" #1' if template else "model"
    export(source, tmp_path / f"{name}.gguf", "--dtype", "f16")
    ollama.create("tiny", tmp_path / f"{name}.Modelfile")
    assert "system" not in ollama.call("/api/show", model="tiny", verbose=True)

    tokenizer = reference(source)
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    for messages in CHATS:
        text, ids = their_prompt(tokenizer, messages)
        assert adds_bos * (tokenizer.bos_token or "") + ollama.prompt("tiny", messages) == text
        # Ollama's own tokenizer, which Gemma 3 gets, takes a blank line for two tokens.
        extra = text.count("\n\n") if family == "gemma3" else 0
        assert ollama.chat("tiny", messages)["prompt_eval_count"] == len(ids) + extra


@pytest.fixture(scope="module")
def real(request, tmp_path_factory):
    """REQUANT_CHAT_SOURCE and REQUANT_CHAT_GGUF put another model, with its Modelfile, here."""
    if "REQUANT_CHAT_GGUF" in os.environ:
        return Path(os.environ["REQUANT_CHAT_GGUF"]), reference(os.environ["REQUANT_CHAT_SOURCE"])
    source = request.getfixturevalue("real_model")
    path = tmp_path_factory.mktemp("real") / "model.gguf"
    tool("convert", source, path, "--preset", "Q8_0", "--modelfile")
    return path, reference(source)


def converse(tokenizer, ask):
    """`ask` gives the prompt, its length in tokens, the reply, its length, and why it ended."""
    messages = [{"role": "system", "content": "Answer in one short sentence."}]
    for question, word in (("What is the capital of France?", "Paris"), ("And of Italy?", "Rome")):
        messages.append({"role": "user", "content": question})
        text, ids = their_prompt(tokenizer, messages)
        prompt, prompt_tokens, reply, reply_tokens, ending = ask(messages)
        print(f"{prompt_tokens} tokens, then {reply!r}")
        assert (prompt, prompt_tokens, ending) == (text, len(ids), "stop")
        assert word in reply and "<|" not in reply
        assert reply_tokens == len(tokenizer.encode(reply + tokenizer.eos_token))
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.slow
@needs_ollama
def test_ollama_chats_with_the_real_model(ollama, real):
    path, tokenizer = real
    ollama.create("real", path.with_suffix(".Modelfile"))

    def ask(messages):
        answer = ollama.chat("real", messages, tokens=60)
        prompt = ollama.prompt("real", messages), answer["prompt_eval_count"]
        return *prompt, answer["message"]["content"], answer["eval_count"], answer["done_reason"]

    converse(tokenizer, ask)


@pytest.mark.slow
@needs_llama_server
def test_llama_server_chats_with_the_real_model(real, tmp_path):
    path, tokenizer = real

    def ask(messages):
        prompt = server.call("/apply-template", messages=messages)["prompt"]
        answer = server.call(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=60
        )
        usage, choice = answer["usage"], answer["choices"][0]
        reply = choice["message"]["content"], usage["completion_tokens"]
        return prompt, usage["prompt_tokens"], *reply, choice["finish_reason"]

    with servers.llama_server(tmp_path, path) as server:
        converse(tokenizer, ask)
