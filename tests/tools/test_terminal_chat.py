"""requant-run's chat, typed into a pseudo-terminal."""

import os
import re
import signal
import termios
import threading
from collections import namedtuple

import pexpect
import pytest
import torch
from checkpoints import ABSENT, update_json
from programs import NO_CUDA, OPENMP, SANITIZERS, tool_json, tool_path
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixtures.tiny_models import write_model
from tests.runtime.test_generation import write_reciter

Turn = namedtuple("Turn", "answer cached read written context")
COUNTS = r"\[(\d+) tokens cached, (\d+) read, (\d+) written[^;]*; context (\d+) of \d+\]"


def open_terminal(model, *arguments, echo=False):
    return pexpect.spawn(
        str(tool_path("run")),
        [str(word) for word in (model, *arguments)],
        env=os.environ | SANITIZERS | OPENMP | NO_CUDA | {"NO_COLOR": "1", "LC_ALL": "C"},
        encoding="utf-8",
        echo=echo,
        timeout=120,
    )


def until_prompt(terminal):
    terminal.expect_exact("\r\n> ")
    return terminal.before.replace("\r\n", "\n")


def open_chat(model, *arguments):
    terminal = open_terminal(model, *arguments)
    assert "/reset" in until_prompt(terminal)
    return terminal


def as_turn(shown):
    counts = re.search(COUNTS, shown)
    assert counts, shown
    return Turn(shown[: counts.start()].removesuffix("\n"), *map(int, counts.groups()))


def say(terminal, message):
    terminal.sendline(message)
    return as_turn(until_prompt(terminal))


def exit_code(terminal):
    terminal.expect(pexpect.EOF)
    return terminal.wait()


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model whose answers do not end by themselves."""
    directory = tmp_path_factory.mktemp("endless")
    write_model(
        directory, "qwen2", tokenizer=True, eos_token_id=None, max_position_embeddings=99999
    )
    update_json(directory / "generation_config.json", eos_token_id=None)
    update_json(directory / "tokenizer_config.json", eos_token=ABSENT)
    return directory


@pytest.mark.slow
def test_the_real_model_says_what_transformers_says_and_reads_each_turn_once(real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    reference = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    terminal = open_chat(real_model, "--temperature", 0, "-n", 24)
    messages, context = [], 1
    for question in ("My name is Ada. What is the capital of France?", "What is my name?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt["input_ids"].shape[1]
        ids = reference.generate(**prompt, max_new_tokens=24, do_sample=False)[0, length:]
        turn = say(terminal, question)
        assert turn.answer == tokenizer.decode(ids, skip_special_tokens=True)
        assert turn.cached + turn.read == length
        assert turn.cached >= context - 1
        messages.append({"role": "assistant", "content": turn.answer})
        context = turn.context
    terminal.sendeof()
    assert exit_code(terminal) == 0


def test_reset_forgets_all_but_the_system_prompt(endless):
    terminal = open_chat(endless, "--temperature", 0, "-n", 5, "--system", "Be brief.")
    first, second = say(terminal, "Ahoy"), say(terminal, "Ahoy")
    assert (first.cached, first.written) == (0, 5)
    assert second.cached >= first.read and second.context > first.context
    terminal.sendline("/reset")
    terminal.expect_exact("> ")
    again = say(terminal, "Ahoy")
    assert (again.answer, again.context, again.read) == (first.answer, first.context, 1)
    terminal.sendline("/exit")
    assert exit_code(terminal) == 0


CHANNELS = (
    "{% for m in messages %}{{ m.role }}:{{ '<|start_header_id|>' if m.role == 'assistant' }}"
    "{{ m.content }}{{ ending }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def test_later_turns_have_the_answer_without_the_channel_before_it(tmp_path):
    write_model(tmp_path, "llama", tokenizer=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    reply = ["R", "<|end_header_id|>", "<|start_header_id|>", "A"]
    write_reciter(tmp_path, tokenizer.convert_tokens_to_ids([":", *reply, tokenizer.eos_token]))
    (tmp_path / "chat_template.jinja").write_text(CHANNELS)
    terminal = open_chat(tmp_path, "--temperature", 0, "--variable", "ending=Over.")
    assert say(terminal, "Hi").answer == "".join(reply)
    turn = say(terminal, "Ho")
    said = [("user", "Hi"), ("assistant", "A"), ("user", "Ho")]
    expected = tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in said],
        chat_template=CHANNELS,
        add_generation_prompt=True,
        ending="Over.",
    )
    assert turn.cached + turn.read == len(expected["input_ids"])


def test_a_full_context_is_announced_and_the_chat_goes_on(endless):
    terminal = open_chat(endless, "--context", 96)
    terminal.sendline("Ahoy")
    shown = until_prompt(terminal)
    assert as_turn(shown).context == 96 and "the context of 96 is full; /reset" in shown
    terminal.sendline("More " * 50)
    assert "that message would make it" in until_prompt(terminal)
    terminal.sendline("/reset")
    terminal.expect_exact("> ")
    assert say(terminal, "More").written > 0
    terminal.sendeof()
    assert exit_code(terminal) == 0


def test_ctrl_c_stops_an_answer_and_then_the_program(endless):
    terminal = open_chat(endless, "--context", 99999, "--temperature", 1, "--seed", 1)
    terminal.sendline("Ahoy")
    terminal.expect(r"\w")
    terminal.sendintr()
    assert as_turn(until_prompt(terminal)).context < 99999
    terminal.sendintr()
    exit_code(terminal)
    assert terminal.signalstatus == signal.SIGINT


def type_ahead(terminal, text):
    """From a thread, since the terminal takes no more until what it shows is read."""
    threading.Thread(target=terminal.send, args=[text], daemon=True).start()


def next_turn(terminal):
    terminal.expect(COUNTS)
    return as_turn(terminal.after)


def prompt_length(model, question):
    return len(tool_json("run", model, "-p", question, "-n", 0)["prompt_tokens"])


@pytest.mark.parametrize("echo", [False, True])
def test_long_lines_arrive_whole(endless, echo):
    line = "the\tferry's café 渡船 🙂 " * 200 + "end"
    assert len(line.encode()) > 5000
    terminal = open_terminal(endless, "--context", 9999, "-n", 1, echo=echo)
    terminal.expect_exact("> ")
    # The second waits in the terminal while the first is answered.
    type_ahead(terminal, f"{line}\n/reset\n{line}\n")
    expected = prompt_length(endless, line)
    for turn in (next_turn(terminal), next_turn(terminal)):
        assert turn.cached + turn.read == expected
    terminal.sendeof()
    assert exit_code(terminal) == 0


def test_a_line_can_be_edited_and_recalled(endless):
    terminal = open_terminal(endless, "-n", 1, echo=True)
    terminal.expect_exact("> ")
    terminal.send("ferré\x7fy\x01the \n/reset\n\x10\x10\n")
    first, again = next_turn(terminal), next_turn(terminal)
    assert first.read == prompt_length(endless, "the ferry") == again.cached + 1


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_the_terminal_is_left_as_it_was(endless, ending):
    terminal = open_terminal(endless, "--context", 99999, echo=True)
    terminal.expect_exact("> ")
    if ending == signal.SIGTERM:
        terminal.sendline("Ahoy")
        terminal.expect(r"Ahoy\s+\S")
    usual = termios.ICANON | termios.ECHO
    assert not termios.tcgetattr(terminal.child_fd)[3] & usual
    terminal.kill(ending) if ending else terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert termios.tcgetattr(terminal.child_fd)[3] & usual == usual


def test_a_chat_needs_a_template(source):
    update_json(source / "tokenizer_config.json", chat_template=ABSENT)
    terminal = open_terminal(source)
    assert exit_code(terminal) == 2
    assert "no chat template" in terminal.before and "-p" in terminal.before
