"""Where calibration's tokens come from: the user's files, and the model's own writing."""

import json
import re
import shlex
import shutil
import signal

import numpy as np
import pytest
from checkpoints import UP, contents, convert, read_json, write_tensors
from programs import driver, emulated, faulty_convert, tool, tool_json
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from fixtures.tiny_models import write_model
from fixtures.tiny_tokenizers import CHATML, write_tokenizer

WINDOW = 64
SELF = ["--preset", "int4", "--self-calibrate", "--max-tokens", 200, "--context", 48]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer adds no BOS, so each window is just what was drawn."""
    directory = tmp_path_factory.mktemp("model")
    write_model(directory, "qwen2", tokenizer=True)
    return directory


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    """Without a chat template, so that no window is set in one."""
    return with_template(model, tmp_path_factory.mktemp("base"), None)


def with_template(model, directory, template):
    shutil.copytree(model, directory, dirs_exist_ok=True)
    settings = read_json(model / "tokenizer_config.json") | {"chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def draw(model, count, *texts, window=WINDOW, **options):
    return [
        int(n) for n in driver("corpus", model, window, count, *texts, **options).stdout.split()
    ]


def windows(tokenizer, ids, size=WINDOW):
    return [tokenizer.decode(ids[i : i + size], False) for i in range(0, len(ids), size)]


def numbered(path, count, form="plain", mark="é"):
    """Each word says where in the file it is."""
    words = [f"{mark}{n:06}" for n in range(count)]
    if form == "plain":
        path.write_text(" ".join(words))
        return path
    step = {"records": 5, "chat": 5, "long records": count // 2}[form]
    texts = [" ".join(words[i : i + step]) for i in range(0, count, step)]
    records = (
        {"messages": [{"role": "user", "content": text}]} if form == "chat" else {"text": text}
        for text in texts
    )
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\r\n" for r in records))
    return path


@pytest.mark.parametrize(
    ("form", "words"),
    [
        *[("plain", words) for words in (300, 5000, 500_000)],
        *[(form, words) for form in ("records", "long records") for words in (5000, 500_000)],
        ("chat", 5000),
    ],
)
def test_windows_come_from_all_over_a_file(model, base, tokenizer, tmp_path, form, words):
    source = model if form == "chat" else base
    ids = draw(source, 8 * 256 - 100, numbered(tmp_path / "text", words, form), window=256)
    assert len(ids) == 8 * 256 - 100
    runs = [[int(n) for n in re.findall(r"é(\d{6})", w)] for w in windows(tokenizer, ids, 256)]
    assert all(run == list(range(run[0], run[-1] + 1)) for run in runs)
    assert len({n for run in runs for n in run}) == sum(map(len, runs))
    places = np.array([run[0] / words for run in runs])
    assert np.sort(places) == pytest.approx(np.arange(8) / 8, abs=0.06)
    assert np.abs(np.diff(places)).min() > 0.25


def test_a_file_that_fits_is_taken_as_it_is(base, tokenizer, tmp_path):
    text = numbered(tmp_path / "text", 100)
    expected = tokenizer.encode(text.read_text()).ids
    assert draw(base, len(expected), text) == draw(base, 10**6, text) == expected


def test_files_share_the_tokens_and_take_turns(base, tokenizer, tmp_path):
    sizes = {"x": 9000, "q": 3, "z": 400}
    texts = [numbered(tmp_path / mark, size, mark=mark) for mark, size in sizes.items()]
    short = tokenizer.encode(texts[1].read_text()).ids
    ids = draw(base, 6 * WINDOW + len(short), *texts)
    assert ids[6 * WINDOW :] == short
    assert [set(w) & set(sizes) for w in windows(tokenizer, ids)[:6]] == [{"x"}, {"z"}] * 3


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma"])
def test_every_third_window_of_a_plain_text_is_a_conversation(model, tmp_path, family):
    chat = shutil.copytree(model, tmp_path / "chat")
    write_tokenizer(chat, family)
    reference, size = AutoTokenizer.from_pretrained(chat), 1024
    text = numbered(tmp_path / "text", 1800)
    text.write_text(text.read_text().replace(" ", "."))  # templates trim spaces
    drawn = [
        windows(reference.backend_tokenizer, draw(source, 6 * size, text, window=size), size)
        for source in (with_template(chat, tmp_path / "base", None), chat)
    ]
    for index, (plain, framed) in enumerate(zip(*drawn, strict=True)):
        if index % 3 != 1:
            assert framed == plain
            continue
        said = re.findall(r"[é\d.\ufffd]{20,}", framed)
        assert len(said) == 4 and all(each.endswith(".") for each in said[:3])
        assert "".join(said)[2:-1] in plain  # a window may split a character
        roles = 2 * ["user", "assistant"]
        messages = [{"role": a, "content": b} for a, b in zip(roles, said, strict=True)]
        assert reference.apply_chat_template(messages, tokenize=False).startswith(framed)


def test_texts_with_a_conversation_stay_as_they_are(model, tokenizer, tmp_path):
    texts = [numbered(tmp_path / "text", 900), numbered(tmp_path / "chat.jsonl", 900, "chat")]
    drawn = windows(tokenizer, draw(model, 8 * 256, *texts, window=256), 256)
    assert ["<|im_start|>" in window for window in drawn] == 4 * [False, True]


@pytest.mark.parametrize("opening", ["{{ strftime_now('%Y') }} years. ", 100 * "Many years. "])
def test_a_dated_or_long_system_prompt_is_left_out(model, tokenizer, tmp_path, opening):
    source = with_template(model, tmp_path / "source", opening + CHATML)
    ids = draw(source, 512, numbered(tmp_path / "text", 900), window=256)
    assert "<|im_start|>assistant" in tokenizer.decode(ids, False)
    assert "years" not in tokenizer.decode(ids)


@pytest.mark.parametrize("template", ["{% broken", "{{ raise_exception('no') }}", 7])
def test_an_unusable_template_leaves_the_text_plain(model, base, tmp_path, template):
    source, text = with_template(model, tmp_path / "source", template), tmp_path / "text"
    assert draw(source, 512, numbered(text, 900), window=256) == draw(base, 512, text, window=256)


def test_the_manifest_covers_each_text_to_its_end(model, tmp_path):
    texts = [numbered(tmp_path / mark, 200_000, mark=mark) for mark in "ab"]
    options = ["--max-tokens", 64, "--calibrate", texts[0], "--calibrate", texts[1]]
    out = convert(model, tmp_path / "out", *options)
    assert tool_json("convert", model, out, *options)["was_finished"]
    texts[1].write_text(texts[1].read_text()[:-1] + "!")
    assert "not this source" in tool("convert", model, out, *options, code=3).stderr


def test_a_bad_record_deep_in_a_file_is_placed(model, tmp_path):
    text = numbered(tmp_path / "text.jsonl", 5000, "records")
    lines = text.read_text().splitlines()
    text.write_text("\n".join(lines[:400] + [line.replace("text", "body") for line in lines[400:]]))
    message = driver("corpus", model, WINDOW, 2 * WINDOW, text, code=3).stderr
    assert re.search(r"text.jsonl: line 50\d: a record needs", message)


def test_the_model_writes_each_genre_from_distinct_starts(model, tokenizer):
    ids = draw(model, 8 * 200 + 9, "self", window=200)
    assert len(ids) == 8 * 200 + 9
    assert ids == draw(model, len(ids), "self", window=200, env={"OMP_NUM_THREADS": "1"})
    texts = windows(tokenizer, ids, 200)
    assert len(set(texts)) == 9
    assert texts[1].startswith("import os") and texts[3].startswith("Die Gemeinde")
    assert "<|im_start|>user\nWhy is the sky" in texts[2]
    assert "\n\nWir waren" in texts[3]
    assert len(set(ids[100:200])) > 30  # sampled, and no loop


def test_own_text_takes_its_share_beside_a_file(model, tokenizer, tmp_path):
    ids = draw(model, 4 * WINDOW, numbered(tmp_path / "text", 900), "self")
    assert ids[WINDOW : 2 * WINDOW] + ids[3 * WINDOW :] == draw(model, 2 * WINDOW, "self")
    assert "é000000" in tokenizer.decode(ids[:WINDOW])


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe_text"])
def test_self_calibration_lowers_the_divergence(tmp_path, family):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True)
    own = convert(source, tmp_path / "own", *SELF[:3], "--max-tokens", 2000, "--context", 128)
    plain = convert(source, tmp_path / "plain", *SELF[:2])
    text = ["--source", source, "--text", "fixtures/demo.txt", "--max-tokens", 256]
    ours, theirs = (tool_json("verify", out, *text)["model"]["kl_mean"] for out in (own, plain))
    assert ours < 0.9 * theirs


def test_a_resumed_run_does_not_write_again(model, tmp_path):
    whole = tool("convert", model, tmp_path / "whole", *SELF, "--json")
    assert re.search(r"writes 200 tokens .* about \d+ seconds", whole.stderr)
    assert 0 < json.loads(whole.stdout)["writing_seconds"] < json.loads(whole.stdout)["seconds"]
    recipe = read_json(tmp_path / "whole" / "manifest.json")["recipe"]
    assert recipe["calibration"]["own_tokens"] == 200

    for name in ("sound", "damaged"):
        out = tmp_path / name
        faulty_convert("sync 4 9", model, out, *SELF, code=-signal.SIGKILL)
        if name == "damaged":
            kept = tmp_path / f".{name}.requant-journal" / "own-text"
            kept.write_bytes(kept.read_bytes()[:-4] + b"\xff" * 4)
        result = tool_json("convert", model, out, *SELF)
        assert result["resumed_files"] and (result["writing_seconds"] == 0) == (name == "sound")
        assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.slow
def test_the_model_writes_on_an_emulated_gpu(model, tmp_path):
    options = ["--self-calibrate", "--max-tokens", 64, "--context", 32, "--device", "cuda"]
    options += ["--dry-run", "--target-bits", 6]
    tool("convert", model, tmp_path / "out", *options, env=emulated())
    full = tool("convert", model, tmp_path / "out", *options, env=emulated(memory=1 << 16), code=3)
    assert "--self-calibrate: " in full.stderr and "GPU" in full.stderr


def test_nan_is_named_before_the_model_writes(source, tmp_path, refuse):
    tensors = write_model(source, "llama", tokenizer=True)
    tensors[UP][3, 5] = np.nan
    write_tensors(source, tensors)
    refuse(source, f"{UP} holds NaN at [3, 5]", to=(tmp_path / "out", *SELF))


def test_a_budget_alone_gives_the_command_that_calibrates(source, tmp_path):
    out, options = tmp_path / "it's out", ["--target-bits", "6", "--rule", "*embed*=int8"]
    *_, lead, command = tool("convert", source, out, *options).stderr.splitlines()
    assert re.search(r"in about \d+ seconds", lead)
    expected = ["requant-convert", "--self-calibrate", "--force", str(source), str(out), *options]
    assert sorted(shlex.split(command)) == sorted(expected)
    small = ["--max-tokens", 32]
    assert "--self" not in tool("convert", *shlex.split(command)[1:], *small).stderr

    (source / "tokenizer.json").unlink()
    assert "--self" not in tool("convert", source, out, *options, "--force").stderr
