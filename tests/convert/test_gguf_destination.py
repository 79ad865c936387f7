"""However a conversion to a GGUF ends, no half of a model is left, and the same command ends it."""

import random
import re
import shutil
import signal

import pytest
from checkpoints import UP, contents, convert, gaussian
from programs import STRESS, execute, faulty_convert, tool, tool_json, tool_path
from safetensors.numpy import load_file, save_file

from fixtures.portable_models import write_wide
from fixtures.tiny_gguf import write_gguf
from tests.convert.test_faults import REASONS
from tests.convert.test_gguf_to_gguf import fused
from tests.convert.test_interruptions import require
from tests.convert.test_to_gguf import CALIBRATE, Q4_K
from tests.verify.test_damage import flip

SPLIT = ["--shard-size", "3KB"]
Q8_0 = ["--rule", "*=gguf:Q8_0"]


@pytest.fixture
def small(tmp_path):
    tensors = {f"blk.{layer}.ffn_up.weight": gaussian(16, 256, seed=layer) for layer in range(3)}
    return write_gguf(tmp_path / "small.gguf", tensors)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if name[0] != "."}


def count_calls(kind, *arguments):
    return int(re.search(r"\((\d+) calls\)", faulty_convert(f"{kind} 0", *arguments).stderr)[1])


@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.parametrize("split", [[], SPLIT])
@pytest.mark.parametrize("kind", REASONS)
def test_each_call_fails_in_turn(small, tmp_path, kind, split, killed):
    old = contents(convert(small, tmp_path / "old" / "out.gguf", *Q8_0, *split).parent)
    new = contents(convert(small, tmp_path / "new" / "out.gguf", *Q4_K, *split).parent)
    parent = tmp_path / "parent"
    arguments = [small, parent / "out.gguf", *Q4_K, *split, "--force", "--quiet", "--threads", 1]
    shutil.copytree(tmp_path / "old", parent)
    calls = range(1, count_calls(kind, *arguments) + 1)
    if not STRESS and kind != "rename":
        calls = random.Random(0).sample(calls, min(len(calls), 3))
    for call in calls:
        shutil.rmtree(parent)
        shutil.copytree(tmp_path / "old", parent)
        result = faulty_convert(f"{kind} {call}" + " 9" * killed, *arguments, code=None)
        context = call, result.stderr
        assert result.returncode == (-signal.SIGKILL if killed else 3), context
        assert killed or REASONS[kind] in result.stderr, context
        found = visible(parent)
        assert found in (old, new) or (split and min(new) not in found), context
        tool("convert", *arguments)
        assert contents(parent) == new, context


def test_shards_that_were_moving_in_need_no_force(small, tmp_path):
    arguments = [small, tmp_path / "parent" / "out.gguf", *Q4_K, *SPLIT]
    faulty_convert("rename 3 9", *arguments, code=-signal.SIGKILL)
    assert len(visible(tmp_path / "parent")) == 2
    assert tool_json("convert", *arguments)["resumed_files"] == 4
    whole = convert(small, tmp_path / "whole" / "out.gguf", *Q4_K, *SPLIT)
    assert contents(tmp_path / "parent") == contents(whole.parent)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text", "fused"])
def test_calibration_resumes_to_the_same_bytes(tmp_path, family):
    source = write_wide(tmp_path / "source", "llama" if family == "fused" else family)
    if family == "fused":
        source = fused(source, tmp_path / "fused.gguf")
    options = [*Q4_K, *CALIBRATE, "--shard-size", "300KB", "--threads", 1]
    writes = count_calls("write", source, tmp_path / "whole" / "out.gguf", *options)
    out = tmp_path / "parent" / "out.gguf"
    faulty_convert(f"write {writes // 2} 9", source, out, *options, code=-signal.SIGKILL)
    assert not visible(out.parent)
    assert 0 < tool_json("convert", source, out, *options)["resumed_files"] < 4
    assert contents(out.parent) == contents(tmp_path / "whole")


def test_only_what_is_still_right_is_kept(small, tmp_path):
    out = tmp_path / "parent" / "out.gguf"
    faulty_convert("sync 1 9", small, out, *Q4_K, code=-signal.SIGKILL)
    partial = out.with_name(".out.gguf.requant-partial") / "gguf.partial"
    assert partial.read_bytes()[:4] != b"GGUF"
    flip(partial, partial.stat().st_size - 1)
    assert tool_json("convert", small, out, *Q4_K)["resumed_files"] == 3
    assert out.read_bytes() == convert(small, tmp_path / "whole.gguf", *Q4_K).read_bytes()

    faulty_convert("sync 1 9", small, out, *Q8_0, "--force", code=-signal.SIGKILL)
    assert not tool_json("convert", small, out, *Q4_K, "--method", "rtn", "--force")[
        "resumed_files"
    ]


@pytest.mark.parametrize("split", [[], ["--shard-size", "300KB"]])
def test_a_rerun_knows_its_own_file(tmp_path, split):
    source = write_wide(tmp_path / "source", "llama")
    arguments = [source, tmp_path / "out.gguf", *Q4_K, *split]
    first, second = tool_json("convert", *arguments), tool_json("convert", *arguments)
    assert second["was_finished"] and not first["was_finished"]
    assert second["tensors"] == first["tensors"] and second["file_bytes"] == first["file_bytes"]
    assert "this recipe" in tool("convert", *arguments, "--method", "rtn", code=3).stderr

    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {UP: -tensors[UP]}, source / "model.safetensors")
    assert "have changed" in tool("convert", *arguments, code=3).stderr
    assert not tool_json("convert", *arguments, "--force")["was_finished"]
    last = max(tmp_path.glob("*.gguf"))
    flip(last, last.stat().st_size - 100)
    assert "--force" in tool("convert", *arguments, code=3).stderr
    tool("convert", *arguments, "--force")
    tool("verify", last)


def test_either_form_replaces_the_other(small, tmp_path):
    out = convert(small, tmp_path / "parent" / "out.gguf", *Q4_K)
    out.chmod(0o600)
    theirs = shutil.copy(small, out.with_name("out-00001-of-00009.gguf"))
    tool("convert", small, out, *Q4_K, *SPLIT, code=3)
    tool("convert", small, out, *Q4_K, *SPLIT, "--force")
    shards = sorted(out.parent.glob("*-of-00003.gguf"))
    assert not out.exists() and [shard.stat().st_mode & 0o777 for shard in shards] == [0o600] * 3
    tool("convert", small, out, *Q4_K, "--force")
    assert sorted(out.parent.iterdir()) == [theirs, out]


def test_force_spares_what_is_not_ours(small, tmp_path):
    ours = convert(small, tmp_path / "ours.gguf", *Q8_0)
    shutil.copy(small, tmp_path / "theirs.gguf")
    (tmp_path / "split-00002-of-00003.gguf").write_text("notes")
    (tmp_path / "folder.gguf").mkdir()
    before = contents(tmp_path)
    for source, name, options, words in [
        (small, "theirs.gguf", [], "only a GGUF that requant wrote"),
        (small, "split.gguf", SPLIT, "only a GGUF that requant wrote"),
        (small, "folder.gguf", [], "one file"),
        (ours, "ours.gguf", [], "is the source"),
    ]:
        result = tool("convert", source, tmp_path / name, *Q4_K, *options, "--force", code=3)
        assert words in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("marked", "code"), [(16 * 256 * 4, 0), (1, 3)])
def test_force_knows_the_first_releases_exports(small, tmp_path, marked, code):
    mark = {"requant.export.data_bytes": marked}
    old = write_gguf(tmp_path / "old.gguf", {"output.weight": gaussian(16, 256)}, mark)
    tool("convert", small, old, *Q4_K, "--force", code=code)


def test_too_little_room_is_found_first(tmp_path):
    require("unshare", "--map-root-user", "--mount", "true")
    source, disk = write_wide(tmp_path / "source", "llama"), tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=128k none "$1" && "$2" "$3" "$1/out.gguf"; ls -A "$1"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    result = execute([*mounted, disk, tool_path("convert"), source])
    assert "too little disk space" in result.stderr and not result.stdout
