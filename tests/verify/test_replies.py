"""Which tokens of a conversation are scored."""

import itertools
import json

import pytest
from checkpoints import convert
from programs import driver, tool, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_models import write_model
from fixtures.tiny_tokenizers import CHATML, FAMILIES, write_tokenizer

TURNS = [
    ("system", "The system listens."),
    ("user", "At seven?"),
    ("assistant", "At seven?"),
    ("user", "And the next?"),
    ("assistant", "At nine."),
    ("user", "Well done"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]

CONTENT = "{{ turn.content }}"
TEMPLATES = {
    "reasoning in the last turn": CHATML.replace(
        CONTENT, "{{ '<think></think>' if loop.last and turn.role == 'assistant' }}" + CONTENT
    ),
    "a prompt that closes the reasoning": CHATML
    + "{{ '<think> no need to think </think>' if add_generation_prompt }}",
    "an end after the last turn": CHATML + "{{ '<|endoftext|>' if not add_generation_prompt }}",
}
CASES = [(name, None) for name, family in FAMILIES.items() if family.chat_template]
CASES += [("qwen3", name) for name in TEMPLATES]


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_case(directory, family, template):
    write_tokenizer(directory, family)
    if template:
        (directory / "chat_template.jinja").write_text(TEMPLATES[template])
    return write_records(directory / "chat.jsonl", {"messages": MESSAGES})


def marked(directory, path, count=10000):
    return json.loads(driver("tokenize", "replies", directory, path, count).stdout)


def scored_parts(directory, ids):
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    runs = (list(run) for is_scored, run in itertools.groupby(ids, (0).__le__) if is_scored)
    return [tokenizer.decode(run, skip_special_tokens=False).strip() for run in runs]


@pytest.mark.parametrize(("family", "template"), CASES)
def test_each_reply_is_scored_with_the_token_that_ends_it(tmp_path, family, template):
    path = write_case(tmp_path, family, template)
    ids = marked(tmp_path, path)
    end = {"gemma": "<end_of_turn>", "llama2": " </s>"}.get(family, FAMILIES[family].eos)
    assert scored_parts(tmp_path, ids) == [f"At seven?{end}", f"At nine.{end}"]
    first = next(i for i, token in enumerate(ids) if token >= 0)
    for count in first - 1, first + 2, len(ids) - 1:
        assert marked(tmp_path, path, count) == ids[:count]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "template"), CASES)
def test_the_route_through_transformers_scores_the_same(tmp_path, family, template):
    from package import requant  # noqa: F401  (it finds the library)
    from requant._transformers.replies import mark_prompts
    from requant._transformers.texts import Tokenizer as Reader

    path = write_case(tmp_path, family, template)

    class View:
        side_files = tuple(file.name for file in tmp_path.iterdir())
        path = str(tmp_path)
        read_file = staticmethod(lambda name: (tmp_path / name).read_bytes())

    reader = Reader(View, None)
    [passage] = reader.passages(str(path), 10000)
    is_prompt = mark_prompts(reader, passage.record, passage.tokens, 10000)
    assert is_prompt == [token < 0 for token in marked(tmp_path, path)]


def test_texts_and_conversations_with_no_reply_are_scored_whole(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    records = [{"text": "The ferry"}, {"messages": MESSAGES[1:3]}, {"messages": MESSAGES[3:4]}]
    ids = marked(tmp_path, write_records(tmp_path / "mixed.jsonl", *records))
    question = "<|im_start|>user\nAnd the next?<|im_end|>"
    assert scored_parts(tmp_path, ids) == ["The ferry", "At seven?<|im_end|>", question]


@pytest.fixture
def words(tmp_path):
    source = tmp_path / "source"
    write_model(source, "llama", tokenizer=True)
    write_tokenizer(source, "qwen3")
    reply = "{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}{{ '\\n' }}"
    turn = (
        f"{{% if turn.role == 'assistant' %}}{reply}{{% else %}}{CONTENT}<|im_end|>\n{{% endif %}}"
    )
    (source / "chat_template.jinja").write_text(CHATML.replace(CONTENT + "<|im_end|>\n", turn))
    model = convert(source, tmp_path / "int4", "--preset", "int4")
    path = write_records(tmp_path / "chat.jsonl", {"messages": MESSAGES})
    return [model, "--source", source, "--text", path]


@pytest.mark.slow
def test_the_kl_is_that_under_the_assistants_mask_of_transformers(words, tmp_path):
    import torch
    import transformers
    from foreign import load, mean_kl

    model, _, source, *_ = words
    tool("export", model, tmp_path / "floats", "--to", "hf", "--dtype", "f32")
    chat = transformers.PreTrainedTokenizerFast.from_pretrained(source).apply_chat_template(
        MESSAGES, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    is_scored = chat["assistant_masks"][:, 1:].bool()
    with torch.no_grad():
        logits = [
            load(transformers.AutoModelForCausalLM, each)(chat["input_ids"]).logits[:, :-1]
            for each in (source, tmp_path / "floats")
        ]
    found = tool_json("verify", *words)["model"]
    assert found["replies_only"] and found["tokens"] == is_scored.sum()
    wanted = mean_kl(*(each[is_scored][None] for each in logits))
    assert found["kl_mean"] == pytest.approx(wanted, rel=1e-3)
    whole = tool_json("verify", *words, "--all-turns")["model"]
    assert "replies_only" not in whole
    assert whole["kl_mean"] == pytest.approx(mean_kl(*logits), rel=1e-3)


def test_a_start_with_no_reply_is_refused(words):
    error = tool_json("verify", *words, "--max-tokens", 10, code=2)["error"]
    assert "chat.jsonl: no turn of the assistant" in error


def test_a_long_prompt_leaves_a_round_with_nothing_to_score(words):
    long = {"role": "user", "content": "1 2 3 4 " * 2200}
    write_records(words[-1], {"messages": [long, MESSAGES[2]]})
    found = tool_json("verify", *words, "--context", 50)["model"]
    assert found["text_tokens"] > 17000 and 0 < found["tokens"] < 10
    assert all(position["index"] > 17000 for position in found["worst_positions"])
