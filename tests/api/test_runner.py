"""The C interface's runner, where the sanitizers see it. test_python_model.py has the rest."""

import pytest
from programs import driver, tool_json

from fixtures.tiny_models import write_model


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_it_answers_as_the_tool_does(tmp_path, family):
    write_model(tmp_path, family, tokenizer=True)
    question = "Hi<|im_end|><|eot_id|>"  # which the tool keeps as text
    arguments = ["--system", "Be brief.", "-p", question, "-n", 20, "--device", "cpu"]
    expected = tool_json("run", tmp_path, *arguments)["tokens"]
    answers = driver(
        "runner", tmp_path, "system", "Be brief.", "user", question
    ).stdout.splitlines()
    assert len(set(expected)) > 3
    assert [[int(word) for word in answer.split()] for answer in answers] == [expected] * 2


@pytest.mark.parametrize("messages", [[], ["user"], ["user", "Hi", "assistant"]])
def test_messages_come_in_pairs(source, messages):
    assert "pairs" in driver("runner", source, *messages, code=2).stderr


def test_a_chat_needs_a_tokenizer(tmp_path):
    write_model(tmp_path, "llama")
    assert "tokenizer.json" in driver("runner", tmp_path, "user", "Hi", code=3).stderr
