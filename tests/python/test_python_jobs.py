"""requant.convert, verify and export, against the tools."""

import re
import signal
import threading

import numpy as np
import pytest
from checkpoints import UP, by_name, contents, differing_files, gaussian, write_tensors
from package import requant, start_python
from programs import tool, tool_json
from safetensors.numpy import load_file

from tests.formats.test_adapters import factors, merged, write_adapter


def test_convert_is_the_tool(source, tmp_path):
    rules = ["*up_proj*=fp8", "lm_head*=keep"]
    flags = ["--preset", "int4", "--rule", rules[0], "--rule", rules[1], "--compress"]
    expected = tool_json("convert", source, tmp_path / "tool", *flags)
    result = requant.convert(
        source, tmp_path / "python", preset="int4", rule=rules, compress=True, dry_run=False
    )
    assert result["tensors"] == expected["tensors"]
    assert differing_files(contents(tmp_path / "tool"), contents(tmp_path / "python")) == []


def test_convert_to_a_gguf_is_the_tool(source, tmp_path):
    tool(
        "convert", source, tmp_path / "tool" / "a.gguf", "--preset", "Q8_0", "--shard-size", "99KB"
    )
    with pytest.warns(requant.RequantWarning, match="no tokenizer|whole blocks"):
        requant.convert(
            source, tmp_path / "python" / "a", to="gguf", preset="Q8_0", shard_size=99000
        )
    assert contents(tmp_path / "python") == contents(tmp_path / "tool")


def test_verify_takes_several_models_and_texts(source, converted):
    texts = ["fixtures/demo.txt", __file__]
    words = ["--source", source, "--text", texts[0], "--text", texts[1], "--max-tokens", 20]
    expected = tool_json("verify", converted, source, *words)
    assert requant.verify(converted, source, source=source, text=texts, max_tokens=20) == expected


def test_verify_is_the_tool(source, converted):
    expected = tool_json("verify", converted, "--source", source, "--device", "cpu")
    result = requant.verify(converted, source=source, device="cpu", min_sqnr=20.5)
    assert result["ok"]
    assert result["tensors"] == expected["tensors"]


def test_one_adapter_or_several(source, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    other = write_adapter(tmp_path / "other", factors(seed=7))
    expected = contents(merged(source, tmp_path / "tool", adapter, other))
    requant.convert(source, tmp_path / "out", rule="*=keep", lora=[adapter, str(other)])
    assert contents(tmp_path / "out") == expected
    for lora, exact in (([adapter, other], True), (adapter, False)):
        tensors = requant.verify(tmp_path / "out", source=source, lora=lora)["tensors"]
        assert by_name(tensors)[UP]["exact"] == exact


def test_a_failed_check_carries_its_result(source, converted):
    with pytest.raises(requant.CheckFailed) as raised:
        requant.verify(converted, source=source, min_sqnr=99)
    assert UP in [failure["tensor"] for failure in raised.value.result["failures"]]


def test_safetensors_reads_an_export(converted, tmp_path):
    requant.export(converted, tmp_path / "out", to="hf", dtype="f32")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert np.array_equal(exported[UP], requant.open(converted).tensor(UP))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"preset": "int9"}, "int9"),
        ({"presets": "int4"}, "unknown option 'presets'"),
        ({"threads": -1}, "threads"),
        ({"preset": True}, "needs a value"),
        ({"force": "no"}, "takes no value"),
    ],
)
def test_a_wrong_option(source, tmp_path, options, words):
    with pytest.raises(requant.UsageError, match=words):
        requant.convert(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "keywords", "left_out"),
    [
        ("convert", requant.ConvertOptions, {"vram"}),
        ("verify", requant.VerifyOptions, set()),
        ("export", requant.ExportOptions, set()),
    ],
)
def test_the_types_name_the_options_of_the_tool(name, keywords, left_out):
    flags = set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", tool(name, "--help").stdout, re.MULTILINE))
    expected = flags - left_out - {"json", "quiet", "help", "help-as", "version"}
    if name == "verify":
        expected.add("min-cosine")  # the tool runs no encoder, so it has no such gate
    assert {keyword.replace("_", "-") for keyword in keywords.__annotations__} == expected


def test_progress_comes_on_the_calling_thread(source, tmp_path):
    seen = []

    def progress(*event):
        assert threading.current_thread() is caller
        seen.append(event)

    caller = threading.current_thread()
    requant.convert(source, tmp_path / "out", progress=progress)
    stage, done, total = seen[-1]
    figures = [event[1] for event in seen if event[0] == stage]
    assert figures == sorted(figures)
    assert figures[0] == 0 < done == total


def test_an_exception_in_progress_cancels(source, converted):
    before = contents(converted)
    with pytest.raises(ZeroDivisionError):
        requant.convert(source, converted, preset="int4", force=True, progress=lambda *_: 1 / 0)
    assert differing_files(before, contents(converted)) == []


def test_a_warning_points_at_the_caller(tmp_path):
    source = write_tensors(tmp_path / "source", {UP: gaussian(4, 64) * 1e12})
    with pytest.warns(requant.RequantWarning, match="up_proj") as caught:
        requant.convert(source, tmp_path / "out")
    assert caught[0].filename == __file__


SLOW_CONVERSION = """
import sys, requant
requant.convert(sys.argv[1], sys.argv[2], calibrate=sys.argv[3], max_tokens=10**6, preset="int4",
                threads=1, progress=lambda stage, done, total: print(stage, flush=True))
"""


def test_ctrl_c_ends_a_conversion(source, tmp_path):
    (text := tmp_path / "text").write_text("Some words to calibrate on. " * 20_000)
    with start_python(SLOW_CONVERSION, source, tmp_path / "out", text) as process:
        for _ in range(3):
            assert process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n")
    assert not (tmp_path / "out").exists()
