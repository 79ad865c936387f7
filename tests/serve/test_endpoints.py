"""Each endpoint through the official client, held to requant-run's answers and logits."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from programs import emulated, tool_json
from serving import CHAT, COMPLETIONS, serving, write_scripted

from fixtures.tiny_models import write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions

QUESTION = [{"role": "user", "content": "When does the ferry leave?"}]


@pytest.fixture(scope="module")
def model(pristine):
    return pristine / "source"


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--name", "tiny") as server:
        yield server


@pytest.fixture
def chat(server):
    create = server.client().chat.completions.create
    return lambda **body: create(**{"model": "tiny", "messages": QUESTION, "max_tokens": 24} | body)


@pytest.fixture
def complete(server):
    create = server.client().completions.create
    return lambda **body: create(**{"model": "tiny", "prompt": "The ferry"} | body)


def logprobs_of(model, tokens, path):
    tool_json("run", model, "--tokens", ",".join(map(str, tokens)), "-n", 0, "--logits", path)
    logits = np.load(path).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_models_and_health(server):
    models = server.client().models
    assert [each.id for each in models.list()] == [models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        models.retrieve("other")
    assert server.call("/health") == (200, {"status": "ok", "slots": 8, "busy": 0, "waiting": 0})


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_moe_text"])
def test_greedy_answers_are_those_of_run(tmp_path, family):
    write_model(tmp_path, family, tokenizer=True)
    options = ["-p", QUESTION[0]["content"], "-n", 40, "--temperature", 0]
    chatted, continued = (tool_json("run", tmp_path, *options, *raw) for raw in ([], ["--raw"]))
    with serving(tmp_path) as server:
        client, body = server.client(), {"model": server.name, "max_tokens": 40, "temperature": 0}
        answer = client.chat.completions.create(messages=QUESTION, **body)
        assert answer.choices[0].message.content == chatted["text"]
        assert answer.usage.prompt_tokens == len(chatted["prompt_tokens"])
        for prompt in (QUESTION[0]["content"], continued["prompt_tokens"]):
            answer = client.completions.create(prompt=prompt, **body)
            assert answer.choices[0].text == continued["text"]


@pytest.mark.slow
def test_the_real_model_answers_as_in_run(real_model):
    ran = tool_json("run", real_model, "-p", "What is the capital of France?", "-n", 12)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(real_model) as server:
        (choice,) = server.post(CHAT, messages=messages, max_tokens=12)["choices"]
    assert choice["message"]["content"] == ran["text"] and "Paris" in ran["text"]


def test_cuda_serves_shared_batches(tmp_path):
    template = "{{ messages[0].content }}"
    scripts = write_scripted(tmp_path, template, [], ["The ferry leaves."], first=12)
    with serving(tmp_path, "--device", "cuda", env=emulated()) as server:
        answer = server.post(CHAT, **scripts[0].request(server, n=3, logprobs=True))
    assert server.announced["device"] == "cuda-emulated"
    for choice in answer["choices"]:
        assert choice["message"]["content"] == "The ferry leaves."
        assert min(each["logprob"] for each in choice["logprobs"]["content"]) > -1


def test_a_chat_stream_adds_up_to_the_whole(chat):
    body = {"seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = chat(**body)
    *chunks, last = chat(**body, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        scored = [entry for each in own for entry in each.logprobs.content]
        for entry, expected in zip(scored, choice.logprobs.content, strict=True):
            assert (entry.bytes, len(entry.top_logprobs)) == (expected.bytes, 2)
            assert entry.logprob == pytest.approx(expected.logprob, abs=1e-3)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_completion_stream_adds_up_to_the_whole(complete):
    body = {"seed": 5, "temperature": 1, "logprobs": 1, "echo": True}
    (whole,) = complete(**body).choices
    pieces = [chunk.choices[0] for chunk in complete(**body, stream=True)]
    assert "".join(each.text for each in pieces) == whole.text
    assert whole.text.startswith("The ferry") and pieces[-1].finish_reason == "length"
    for key, values in whole.logprobs.model_dump().items():
        assert [value for each in pieces for value in getattr(each.logprobs, key)] == values


def test_a_seed_gives_the_text_of_run_whatever_shares_its_batches(model, server):
    options = ["--raw", "-p", "The", "-n", 30, "--temperature", 0.8, "--top-k", 20, "--top-p", 0.9]
    expected = tool_json("run", model, *options, "--seed", 2**63 + 1)["text"]

    def text(seed):
        body = {"prompt": "The", "max_tokens": 30, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
        return server.post(COMPLETIONS, **body, seed=seed)["choices"][0]["text"]

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(text, [2**63 + 1, None, 2**63] * 4))
    assert texts[::3] == [expected] * 4 and len(set(texts)) == 6


def test_a_batch_of_token_ids_is_scored_by_the_logits_of_run(model, complete, tmp_path):
    generator = np.random.default_rng(0)
    prompts = [generator.integers(0, 500, size).tolist() for size in [1, 450, *range(2, 11)]]
    for _ in range(2):  # the second time, the caches hold them
        answer = complete(prompt=prompts, max_tokens=1, echo=True, logprobs=3, temperature=0)
    assert [choice.index for choice in answer.choices] == list(range(len(prompts)))
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    for prompt, choice in list(zip(prompts, answer.choices, strict=True))[:3]:
        rows = logprobs_of(model, prompt, tmp_path / "logits.npy")
        expected = [*rows[np.arange(len(prompt) - 1), prompt[1:]], rows[-1].max()]
        first, *scores = choice.logprobs.token_logprobs
        assert first is None and choice.logprobs.top_logprobs[0] is None
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        tops = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(tops, rows.max(axis=1), atol=1e-4)


def test_a_chat_is_scored_by_the_logits_of_run(model, chat, tmp_path):
    ran = tool_json("run", model, "-p", QUESTION[0]["content"], "-n", 6, "--temperature", 0)
    rows = logprobs_of(model, ran["prompt_tokens"] + ran["tokens"][:-1], tmp_path / "logits.npy")
    for _ in range(2):
        answer = chat(max_tokens=6, temperature=0, logprobs=True, top_logprobs=4)
    assert answer.usage.prompt_tokens_details.cached_tokens == len(ran["prompt_tokens"]) - 1
    entries = answer.choices[0].logprobs.content
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-rows[-6:])[:, :4], atol=1e-4)
    assert [entry.logprob for entry in entries] == [top[0] for top in tops]


SAID = "Tea 🙂 at seven, tea at eight."


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = tmp_path_factory.mktemp("scripted")
    (script,) = write_scripted(model, "{{ messages[0].content }}", [], [SAID], first=8)
    with serving(model) as server:
        yield server, script


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("even, t", "Tea 🙂 at s"),
        (["eight", "🙂"], "Tea "),
        (["at seventy", ".!"], SAID),
        (["T"], ""),
    ],
)
def test_no_part_of_a_stop_string_is_sent(scripted, stop, expected):
    server, script = scripted
    body = script.request(server, stop=stop)
    (choice,) = server.post(CHAT, **body)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    chunks = server.post(CHAT, **body, stream=True)
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == expected


def test_a_token_that_ends_the_text_is_scored_too(scripted):
    """A harness takes the last entry for the one token that it asked for."""
    server, script = scripted
    prompt = [1] * script.start + script.tokens[:-1]
    body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 1, "stop": "tea"}
    (choice,) = server.post(COMPLETIONS, **body)["choices"]
    assert choice["finish_reason"] == "stop" and choice["text"].endswith(SAID)
    assert len(choice["logprobs"]["token_logprobs"]) == len(prompt) + 1
    assert choice["logprobs"]["text_offset"][-1] == len(choice["text"])


def test_the_context_ends_an_answer_and_refuses_a_prompt(complete):
    answer = complete(prompt=[5] * 1020, max_tokens=100, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (5, "length")
    with pytest.raises(openai.BadRequestError, match=r"1025 tokens.* 1024") as caught:
        complete(prompt=[5] * 1025)
    assert caught.value.code == "context_length_exceeded"


def test_each_conversation_finds_its_history_in_the_cache(model):
    with serving(model, "--slots", 3) as server:
        talks = [[{"role": "user", "content": word}] for word in ("Hi", "Ho", "tea " * 40)]
        lengths = [0, 0, 0]
        for _ in range(3):
            for number, talk in enumerate(talks):
                answer = server.post(CHAT, messages=talk, max_tokens=5)
                usage = answer["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= lengths[number]
                lengths[number] = usage["prompt_tokens"]
                talk += [answer["choices"][0]["message"], {"role": "user", "content": "And?"}]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
STRICT = [{"type": "function", "function": {"name": "f", "strict": True}}]
REFUSED = [
    (CHAT, "frequency_penalty", 0.5),
    (CHAT, "logit_bias", {"5": 1}),
    (CHAT, "response_format", {"type": "json_object"}),
    (CHAT, "reasoning_effort", "low"),
    (CHAT, "stream_options", {"continuous_usage_stats": True}),
    (CHAT, "tools", STRICT),
    (CHAT, "top_logprobs", 2),
    (CHAT, "echo", True),
    (CHAT, "made_up", 1),
    (CHAT, "messages", IMAGE),
    (CHAT, "messages", []),
    (CHAT, "messages", [{"role": "king", "content": "Kneel."}]),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    (COMPLETIONS, "suffix", "end"),
    (COMPLETIONS, "best_of", 2),
    (COMPLETIONS, "temperature", -1),
    (COMPLETIONS, "temperature", "0"),
    (COMPLETIONS, "max_tokens", 1.5),
    (COMPLETIONS, "seed", 2**64),
    (COMPLETIONS, "stream", "yes"),
    (COMPLETIONS, "logprobs", 21),
    (COMPLETIONS, "stop", [""]),
    (COMPLETIONS, "stop", ["a"] * 33),
    (COMPLETIONS, "prompt", []),
    (COMPLETIONS, "prompt", [1, "a"]),
    (COMPLETIONS, "prompt", [523]),
    (COMPLETIONS, "prompt", [[1]] * 257),
]


@pytest.mark.parametrize(("path", "name", "value"), REFUSED)
def test_what_would_not_be_obeyed_is_refused_by_name(chat, complete, path, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        (chat if path == CHAT else complete)(extra_body={name: value})
    assert caught.value.param == name and name in caught.value.message


def test_options_that_ask_for_nothing_are_taken(chat):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}}
    assert chat(**idle, user="me", store=False, stop=None).choices[0].message == (
        chat().choices[0].message
    )


def test_other_errors(server, chat, complete):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        chat(model="other", stream=True)
    with pytest.raises(openai.NotFoundError):
        server.client().embeddings.create(model="tiny", input="x")
    assert "1 to 16384" in server.call(CHAT, {"messages": QUESTION * 16385})[1]["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="an answer holds at most"):
        complete(prompt=[[1]] * 100, max_tokens=1000, logprobs=20)
    assert server.call(CHAT)[0] == 405
    for body in (b"", b"[]", b'{"prompt": "\xff"}', b"[" * 5000, json.dumps({}).encode()):
        assert server.call(COMPLETIONS, body)[0] == 400
