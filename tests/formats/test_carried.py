"""What goes with the weights into a conversion or an export, and what must stay behind."""

import json
import os
import shutil
import sys

import pytest
from checkpoints import (
    contents,
    convert,
    differing_files,
    export,
    gaussian,
    read_json,
    update_json,
    write_tensors,
)
from programs import SANITIZED, execute, faulty_convert, tool, tool_json, tool_path

from fixtures.drama_models import to_drama
from fixtures.hybrid_models import write_hybrid
from fixtures.side_files import READ, UNREAD, UNREAD_FOLDERS, write_files, write_side_files

SECRET = b"{{ 'a secret of the user' }}"


def files(directory):
    return {name: data for name, data in contents(directory).items() if data is not None}


def assert_carried(directory):
    found = files(directory)
    assert {name: found.get(name, b"absent").decode() for name in READ} == READ
    assert [name for name, data in found.items() if data == b"unread"] == []


@pytest.fixture
def rich(source):
    return write_side_files(source)


def test_a_conversion_carries_what_loaders_read_and_lists_the_rest(rich, tmp_path):
    result = tool("convert", rich, out := tmp_path / "out", "--json")
    assert_carried(out)
    assert json.loads(result.stdout)["left_out_files"] == sorted(UNREAD + UNREAD_FOLDERS)
    assert "left out, as no part of the model: 1_Pooling/wandb_config.json, " in result.stderr
    manifest = read_json(out / "manifest.json")
    assert manifest["requires"] == ["attachments"]
    assert {*manifest["files"], "manifest.json"} == set(files(out))
    assert tool_json("convert", rich, out)["was_finished"]
    assert_carried(convert(out, tmp_path / "again", "--preset", "int4"))


@pytest.mark.parametrize("target", ["hf", "mlx", "compressed-tensors", "packed", "tiles"])
def test_an_export_carries_them(rich, tmp_path, target):
    small = convert(rich, tmp_path / "small", "--preset", "unary" if target == "packed" else "int4")
    for options in ([], ["--force"]):
        assert export(small, tmp_path / "out", target, *options)["left_out_files"] == []
        assert_carried(tmp_path / "out")


def test_an_export_of_a_source_lists_the_rest(rich, tmp_path):
    assert export(rich, tmp_path / "out", "hf")["left_out_files"] == sorted(UNREAD + UNREAD_FOLDERS)
    assert_carried(tmp_path / "out")


def test_a_drama_directory_keeps_its_codec(tmp_path):
    write_hybrid(tmp_path / "floats")
    to_drama(tmp_path / "floats", source := tmp_path / "drama")
    with (source / "codec.safetensors").open("wb") as codec:
        codec.truncate(257 << 20)
    small = tmp_path / "small"
    assert tool_json("convert", source, small)["left_out_files"] == []
    execute(["cmp", source / "codec.safetensors", small / "codec.safetensors"])
    shutil.rmtree(small)


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "codec.safetensors", "layers.py"])
def test_they_are_hashed(rich, tmp_path, name):
    out = convert(rich, tmp_path / "out")
    tool("verify", out)
    (out / name).write_bytes((out / name).read_bytes()[::-1])
    (failure,) = tool_json("verify", out, code=1)["failures"]
    assert (failure["check"], failure["file"]) == ("hash", name)
    assert name in tool("export", out, tmp_path / "hf", "--to", "hf", code=3).stderr


@pytest.mark.parametrize("name", ["added_tokens.json", "additional_chat_templates/default.jinja"])
def test_one_that_is_added_later_is_noticed(converted, name):
    write_files(converted, {name: "{}"})
    (failure,) = tool_json("verify", converted, code=1)["failures"]
    assert (failure["check"], failure["file"]) == ("unlisted", name)


def test_weights_that_the_code_names_are_not_copied_too(source, tmp_path):
    (source / "model.safetensors").rename(source / "own.safetensors")
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    update_json(source / "config.json", auto_map={"AutoModel": "own.Model"})
    (source / "own.py").write_text("load('own.safetensors')")
    assert list(convert(source, tmp_path / "out").glob("own.*")) == [tmp_path / "out/own.py"]


def test_mlx_names_its_code_as_a_file(source, tmp_path):
    update_json(source / "config.json", model_file="own.py")
    write_files(source, {"own.py": "from .parts import A", "parts.py": ""})
    assert {"own.py", "parts.py"} <= set(contents(convert(source, tmp_path / "out")))


@pytest.mark.parametrize("inside", [False, True])
def test_folders_survive_a_kill_at_each_move(rich, tmp_path, inside):
    new = contents(convert(rich, tmp_path / "new"))
    write_files(old := shutil.copytree(rich, tmp_path / "old"), {"old_tokenizer/vocab.txt": "a"})
    old = convert(old, tmp_path / "converted", "--preset", "fp8")
    out = tmp_path / "parent" / "out"
    options = {"cwd": out} if inside else {}
    for fault in [
        "sync 3",
        "sync 40",
        "rename 2",
        "folder 12",
        *["rename 4", "rename 20"] * inside,
    ]:
        shutil.rmtree(out.parent, ignore_errors=True)
        shutil.copytree(old, out)
        faulty_convert(f"{fault} 9", rich, out, "--force", code=-9, **options)
        convert(rich, out, "--force", **options)
        assert differing_files(new, contents(out)) == [], fault
        assert list(out.parent.iterdir()) == [out]


def test_force_spares_a_users_file_in_a_modules_folder(rich, tmp_path, refuse):
    out = convert(rich, tmp_path / "small")
    (out / "1_Pooling/notes.txt").write_text("mine")
    refuse(rich, "1_Pooling/notes.txt", to=[out, "--force"])


def test_force_does_not_follow_a_link_to_a_folder(rich, tmp_path, refuse):
    out = convert(rich, tmp_path / "small")
    (out / "1_Pooling").symlink_to((out / "1_Pooling").rename(tmp_path / "mine"))
    refuse(rich, "1_Pooling", to=[out, "--force"])


def peak_megabytes(*command):
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(execute([sys.executable, "-c", code, *command]).stdout.split()[-1]) / 1000


def test_a_large_file_is_streamed(source, tmp_path):
    with (source / "tokenizer.model").open("wb") as file:
        file.seek(300 << 20)
        file.write(b"end")
    small, out = tmp_path / "small", tmp_path / "hf"
    peaks = [
        peak_megabytes(tool_path("convert"), source, small, "--threads", 1),
        peak_megabytes(tool_path("export"), small, out, "--to", "hf", "--threads", 1),
    ]
    execute(["cmp", source / "tokenizer.model", out / "tokenizer.model"])
    shutil.rmtree(small)
    shutil.rmtree(out)
    assert SANITIZED or max(peaks) < 100


@pytest.mark.parametrize("path", ["../mine", "/etc", "a/../../mine", "/"])
def test_a_module_outside_the_directory_is_refused(source, tmp_path, refuse, path):
    write_files(tmp_path, {"mine/config.json": "{}"})
    (source / "modules.json").write_text(json.dumps([{"path": path, "type": "a.B"}]))
    refuse(source, "modules.json", "not inside the directory")


@pytest.mark.parametrize("text", ["{}", "[", "[1]", '[{"path": 1}]'])
def test_a_damaged_list_of_modules_is_refused(source, refuse, text):
    (source / "modules.json").write_text(text)
    refuse(source, "modules.json")


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/a", "a//b", "a/", "./a"])
def test_a_manifest_names_nothing_outside(converted, refuse, name):
    listed = read_json(converted / "manifest.json")["files"]
    update_json(converted / "manifest.json", files=listed | {name: listed["config.json"]})
    refuse(converted, "not inside the directory")


def test_a_config_names_no_code_outside(source, converted, tmp_path):
    (tmp_path / "mine.py").write_text("")
    classes = ["../mine.A", f"{tmp_path}/mine.A", "...mine.A", "A", "", 1]
    update_json(source / "config.json", auto_map={"AutoModel": classes}, model_file="../mine.py")
    assert set(contents(convert(source, tmp_path / "out"))) == set(contents(converted))


@pytest.mark.parametrize(
    "name", ["LICENSE", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
)
def test_a_link_out_of_the_folder_is_left_out(source, tmp_path, name):
    secret = write_files(tmp_path / "source-of-mine", {name: SECRET.decode()}) / name
    top = name.split("/")[0]
    (source / top).symlink_to(f"../source-of-mine/{top}")
    out = tmp_path / "out"
    for result in (
        tool_json("convert", source, out / "small"),
        export(source, out / "hf", "hf"),
        export(source, out / "model.gguf", "gguf"),
    ):
        assert result["left_out_files"] == [name]
        assert any(str(secret) in warning for warning in result["warnings"])
    assert [name for name, data in files(out).items() if SECRET in data] == []


def test_a_linked_config_that_is_no_models_is_left_out(tmp_path):
    source = write_tensors(tmp_path / "source", {"a": gaussian(2, 2)})
    (tmp_path / "mine.json").write_text(json.dumps({"auths": SECRET.decode()}))
    (source / "config.json").symlink_to("../mine.json")
    convert(source, tmp_path / "out/small")
    export(source, tmp_path / "out/hf", "hf")
    assert [name for name, data in files(tmp_path / "out").items() if SECRET in data] == []


def into_cache(source, cache):
    """Lays a model out as huggingface_hub does, with its tokenizer among the shared blobs."""
    entry = cache / "models--org--tiny"
    snapshot = entry / "snapshots" / "commit"
    for number, (name, data) in enumerate(files(source).items()):
        blob, link = entry / "blobs" / str(number), snapshot / name
        for folder in (blob.parent, link.parent, cache / "blobs" / "ab"):
            folder.mkdir(parents=True, exist_ok=True)
        if name in ("tokenizer.json", "model.safetensors"):
            blob.symlink_to(f"../../blobs/ab/{number}")
        blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


def test_links_within_a_cache_entry_are_followed(rich, tmp_path):
    snapshot = into_cache(rich, cache := tmp_path / "cache")
    write_files(cache, {"models--org--tiny-private/blobs/0": "unread"})
    (snapshot / "NOTICE").symlink_to("../../../models--org--tiny-private/blobs/0")
    out = convert("org/tiny", tmp_path / "out", env={"HF_HUB_CACHE": str(cache)})
    assert_carried(out)
    assert (out / "tokenizer.json").exists()


@pytest.mark.parametrize("cached", [False, True])
def test_a_folder_of_links_to_a_model_is_that_model(rich, tmp_path, cached):
    model = into_cache(rich, tmp_path / "cache") if cached else rich
    (links := tmp_path / "links").mkdir()
    for path in model.iterdir():
        (links / path.name).symlink_to(path)
    if not cached:
        (links / "NOTICE").symlink_to(model / "README.md")
    assert_carried(out := convert(links, tmp_path / "out"))
    assert (out / "tokenizer.json").exists()


def test_a_linked_config_and_tokenizer_still_run(source, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (source / name).symlink_to((source / name).rename(tmp_path / name))
    tool("run", source, "-p", "Hi", "-n", 1)
    assert tool_json("convert", source, tmp_path / "out")["left_out_files"] == ["tokenizer.json"]
    tool("run", tmp_path / "out", "--tokens", "1", "-n", 1)


def test_a_secret_that_an_older_conversion_took_goes_no_further(converted, tmp_path):
    shutil.copy(converted / "config.json", converted / "wandb_config.json")
    listed = read_json(converted / "manifest.json")["files"]
    update_json(
        converted / "manifest.json", files=listed | {"wandb_config.json": listed["config.json"]}
    )
    assert export(converted, tmp_path / "hf", "hf")["left_out_files"] == ["wandb_config.json"]
    assert not (tmp_path / "hf/wandb_config.json").exists()
