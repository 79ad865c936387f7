"""What all tools share: flags, output streams and exit codes."""

import json
import re
import shlex
import signal
import time

import pytest
from checkpoints import update_json
from programs import REAL_CUDA, execute, start, tool, tool_json, tool_path

COMMON_FLAGS = "--json --threads --quiet --help --version"
FLAGS = {
    "inspect": "",
    "convert": "--preset --rule --method --dry-run --force",
    "verify": "--source --min-sqnr --kernels --device",
    "export": "--to --dtype --shard-size --force",
    "run": "-p --tokens --system --raw -n --temperature --top-p --top-k --seed --context "
    "--tokenizer --logits --bench --device",
}
COMMANDS = {
    "inspect": "{}",
    "convert": "{} out",
    "verify": "{}",
    "export": "{} out --to hf",
    "run": "{} --tokens 1,2 -n 2",
}
WRONG_EVERYWHERE = ["--bogus", "--threads 0", "--threads -1", "--threads 2x", "--threads"]
WRONG = [
    "convert source out --preset int3",
    "convert source out --method magic",
    "convert source out --rule int4",
    "convert source out --rule '*=int4:g48'",
    "convert source out --rule '*=unary:0'",
    "convert source out --rule '*=unary:256'",
    "convert source out --rule '*='",
    "convert source out --context 77",
    "verify source --device cuda",
    "verify source --min-sqnr 20",
    "verify source --source source --min-sqnr nan",
    "verify source --kernels --device abacus",
    "run source --tokens 1 --device abacus",
    "run source --tokens 1 -p hello",
    "run source --tokens ''",
    "run source --tokens 1,,2",
    "run source --tokens 1,x",
    "run source --tokens 1,-2",
    "run source --tokens 1,523",
    "run source --tokens 1,4294967297",
    "run source --tokens 1 -n -1",
    "run source --tokens 1 --temperature -1",
    "run source --tokens 1 --top-p 1.5",
    "run source --tokens 1 --top-k -1",
    "run source --tokens 1 --context 0",
    *(f"{name} {COMMANDS[name].format('source')} {x}" for name in FLAGS for x in WRONG_EVERYWHERE),
    *(f"{name} {COMMANDS[name].format('source')} extra" for name in FLAGS if name != "verify"),
    "verify source source --source source --text text --model-card card.md",
    "verify source --all-turns",
    "verify source --spread",
    "verify source --no-ranking",
    *FLAGS,
]

each_tool = pytest.mark.parametrize("name", FLAGS)


def arguments(name, model):
    return COMMANDS[name].format(model).split()


@each_tool
def test_help_lists_every_flag(name):
    result = tool(name, "--help")
    assert set(f"{COMMON_FLAGS} {FLAGS[name]}".split()) <= set(re.split(r"[\s,]+", result.stdout))
    assert result.stderr == ""


@each_tool
def test_version(name):
    assert re.fullmatch(rf"requant-{name} \d+\.\d+\.\d+\n", tool(name, "--version").stdout)


@each_tool
def test_quiet_success_prints_one_object_and_nothing_else(name, source):
    (source / "README.md").write_text("A note says that this is left out.")
    result = tool(name, *arguments(name, "source"), "--quiet", "--json", cwd=source.parent)
    assert "error" not in json.loads(result.stdout)
    assert json.loads(result.stdout)["warnings"] == []
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("convert source out --preset int4", 0),
        ("convert source out --target-bits 6 --calibrate text --context 16", 0),
        ("export source out --to hf --dtype f16", 0),
        ("export converted out --to mlx", 0),
        ("verify converted --source source --text text --kernels", 1),
        ("run converted --tokens 1,2 -n 1", 1),
    ],
)
def test_quiet_leaves_only_warnings_and_the_answer(source, converted, tmp_path, command, lines):
    (tmp_path / "text").write_text("Some words. " * 10)
    result = tool(*command.split(), "--quiet", cwd=tmp_path)
    assert len(result.stdout.splitlines()) == lines
    assert [line for line in result.stderr.splitlines() if ": warning: " not in line] == []


@each_tool
def test_json_has_the_warnings_that_were_printed(name, source):
    """Each tool says which of two sets of weights it reads."""
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    result = tool(name, *arguments(name, "source"), "--json", cwd=source.parent)
    printed = re.findall(rf"(?m)^requant-{name}: warning: (.*)", result.stderr)
    assert printed
    assert json.loads(result.stdout)["warnings"] == printed


def test_a_failure_keeps_its_warnings(source, tmp_path):
    words = ["--preset", "int4", "--target-bits", 1]
    result = tool_json("convert", source, tmp_path / "out", *words, code=None)
    assert result["error"]
    assert "--preset changes nothing" in result["warnings"][0]


@pytest.mark.parametrize(
    ("size", "plain"),
    [("4GIB", 4 << 30), ("125KIB", 128000), ("125kib", 128000), ("128Kb", 128000)],
)
def test_a_size_is_taken_in_any_letter_case(source, tmp_path, size, plain):
    def files(size):
        tool("export", source, tmp_path / size, "--to", "hf", "--shard-size", size)
        return {path.name: path.stat().st_size for path in (tmp_path / size).iterdir()}

    assert files(size) == files(str(plain))


@pytest.mark.parametrize("command", WRONG)
def test_wrong_usage_exits_2(source, command):
    name, *words = shlex.split(command)
    result = tool(name, *words, code=2, cwd=source.parent)
    assert result.stdout == ""
    assert f"requant-{name}: " in result.stderr
    assert not (source.parent / "out").exists()


@each_tool
def test_failure_is_json_too(name, tmp_path):
    words = arguments(name, "nowhere")
    assert "nowhere" in tool_json(name, *words, code=3, cwd=tmp_path)["error"]
    assert "--bogus" in tool_json(name, *words, "--bogus", code=2, cwd=tmp_path)["error"]


@each_tool
def test_unknown_instruction_set_is_wrong_usage(name, source):
    env = {"REQUANT_ISA": "sse9"}
    result = tool(name, *arguments(name, "source"), code=2, env=env, cwd=source.parent)
    assert "REQUANT_ISA" in result.stderr


@each_tool
def test_lost_output_is_an_error(name, source):
    command = ["sh", "-c", '"$@" >/dev/full', "sh", tool_path(name), *arguments(name, "source")]
    assert "standard output" in execute(command, code=3, cwd=source.parent).stderr


@pytest.mark.parametrize("words", [["verify", "--kernels"], ["run", "--tokens", "1"]])
def test_missing_gpu_is_a_device_error(converted, words):
    env = REAL_CUDA | {"CUDA_VISIBLE_DEVICES": ""}
    result = tool(*words, converted, "--device", "cuda", code=3, env=env)
    assert "cuda" in result.stderr.lower()


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "--tensor", "lm_head.weight", "--out"],
        ["run", "--tokens", "1", "--logits"],
        ["verify", "--report"],
        ["convert", "nowhere", "--dry-run", "--save-recipe"],
    ],
)
def test_a_result_replaces_only_an_earlier_one(source, tmp_path, words):
    for _ in range(2):
        tool(words[0], source, *words[1:], tmp_path / "result")
    for path in (source / "model.safetensors", source / "config.json"):
        before = path.read_bytes()
        assert path.name in tool(words[0], source, *words[1:], path, code=3).stderr
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    "command", ["verify source --source source --text text --report", "run source -p a --logits"]
)
def test_a_stop_says_so_and_leaves_no_file(source, tmp_path, command):
    update_json(source / "config.json", eos_token_id=None, max_position_embeddings=8192)
    (tmp_path / "text").write_text("Some words. " * 100_000)
    name, *words = command.split()
    words += ["result", "--json", "--device", "reference", *(["-n", 8000] if name == "run" else [])]
    process = start([tool_path(name), *words], cwd=tmp_path)
    while not list(tmp_path.glob("*result*")) and process.poll() is None:
        time.sleep(0.002)
    process.send_signal(signal.SIGTERM)
    assert json.loads(process.communicate()[0]) == {"error": "stopped"}
    assert process.returncode == -signal.SIGTERM
    assert not list(tmp_path.glob("*result*"))
