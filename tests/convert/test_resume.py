"""The same command goes on from the finished files, and only from those that are still right."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from checkpoints import UP, contents, convert, gaussian, update_json, write_tensors, writings
from programs import BUILD, faulty_convert, start, tool, tool_json

from fixtures.tiny_models import write_model
from tests.verify.test_damage import flip

TEXT = Path(__file__).parents[2] / "fixtures" / "demo.txt"
CALIBRATE = ["--preset", "int4", "--calibrate", TEXT, "--max-tokens", 96, "--context", 48]
FILES = {"layer00.safetensors", "layer01.safetensors", "globals.safetensors"}
# Three side files are synced first, and each layer once the next file is finished.
AFTER_TWO_LAYERS, AFTER_ALL = "sync 4", "sync 6"


@dataclass
class Job:
    source: Path
    out: Path

    @property
    def partial(self):
        return self.out.with_name(".out.requant-partial")

    @property
    def journal(self):
        return self.out.with_name(".out.requant-journal")

    def kill(self, *options, at=AFTER_ALL):
        faulty_convert(f"{at} 9", self.source, self.out, *options, code=-signal.SIGKILL)

    def pause(self, *options, at=AFTER_TWO_LAYERS):
        command = [BUILD / "tests" / "faulty_convert", self.source, self.out, *options]
        process = start(command, {"FAULT": f"{at} {signal.SIGSTOP:d}"})
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        return process

    def finish(self, *options):
        """Returns the names of the files that were not written again."""
        before = writings(self.partial)
        result = tool_json("convert", self.source, self.out, *options)
        reused = {name for name, *_ in before & writings(self.out)}
        assert result["resumed_files"] == len(reused)
        fresh = self.out.with_name("fresh")
        assert result["tensors"] == tool_json("convert", self.source, fresh, *options)["tensors"]
        assert contents(self.out) == contents(fresh)
        assert not list(self.out.parent.glob(".*"))
        return reused


@pytest.fixture
def job(source, tmp_path):
    return Job(source, tmp_path / "out")


def change_one_weight(source, name=UP):
    """Leaves the file's size and time as they were."""
    path = source / "model.safetensors"
    status = path.stat()
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    flip(path, 8 + length + json.loads(content[8 : 8 + length])[name]["data_offsets"][0])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "options", [[], ["--compress"], ["--target-bits", 6], ["--preset", "trellis5"]], ids=str
)
@pytest.mark.slow
def test_finished_layers_are_kept(job, options):
    job.kill(*options, at=AFTER_TWO_LAYERS)
    assert job.finish(*options) == FILES - {"globals.safetensors"}


@pytest.mark.parametrize("damaged", ["partial", "journal"])
@pytest.mark.parametrize("damage", [lambda p: flip(p, -9), lambda p: os.truncate(p, 9), os.remove])
@pytest.mark.slow
def test_damaged_work_is_done_again(job, damaged, damage):
    job.kill()
    damage(next(getattr(job, damaged).glob("layer01.*")))
    assert job.finish() == FILES - {"layer01.safetensors"}


def test_changed_weight(job):
    job.kill()
    change_one_weight(job.source)
    assert job.finish() == FILES - {"layer00.safetensors"}


@pytest.mark.slow
def test_source_that_was_downloaded_again(job, pristine):
    job.kill()
    shutil.rmtree(job.source)
    shutil.copytree(pristine / "source", job.source, copy_function=shutil.copyfile)
    (job.source / "LICENSE").write_text("new terms")
    assert job.finish() == FILES


@pytest.mark.parametrize(
    ("options", "reused"),
    [
        (["--method", "rtn"], set()),
        (["--compress"], set()),
        (CALIBRATE[2:], set()),
        (["--rule", f"{UP}=int4"], FILES - {"layer00.safetensors"}),
    ],
)
@pytest.mark.slow
def test_changed_recipe(job, options, reused):
    job.kill()
    assert job.finish(*options) == reused


def test_model_in_the_hidden_folder_is_not_trusted(job, converted):
    converted.rename(job.partial)
    job.journal.mkdir()
    assert job.finish() == set()


def test_tensor_that_did_not_fit(tmp_path):
    job = Job(write_tensors(tmp_path / "source", {UP: gaussian(4, 64) * 1e12}), tmp_path / "out")
    job.kill(at="sync 1")
    assert "layer00.safetensors" in job.finish()
    assert tool_json("convert", job.source, job.out)["was_finished"]


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen2", ["--compress"]),
        pytest.param("llama", [], marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", [], marks=pytest.mark.slow),
        pytest.param("gpt2", ["--preset", "int4"], marks=pytest.mark.slow),
        pytest.param("llama", ["--preset", "trellis5"], marks=pytest.mark.slow),
        pytest.param("gemma2", [], marks=pytest.mark.slow),
    ],
)
def test_calibration_goes_on_to_the_same_bytes(tmp_path, family, more):
    write_model(tmp_path / "source", family, tokenizer=True)
    job = Job(tmp_path / "source", tmp_path / "out")
    job.kill(*CALIBRATE, *more, at=AFTER_TWO_LAYERS)
    assert job.finish(*CALIBRATE, *more) == FILES - {"globals.safetensors"}
    assert tool_json("convert", job.source, job.out, *CALIBRATE, *more)["was_finished"]


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        (lambda job: flip(job.partial / "layer01.safetensors", -1), {"layer00.safetensors"}),
        (lambda job: change_one_weight(job.source, "model.embed_tokens.weight"), set()),
        (lambda job: update_json(job.source / "config.json", rope_theta=99.0), set()),
    ],
    ids=["damage", "embedding", "config"],
)
@pytest.mark.slow
def test_calibrated_layer_depends_on_all_before_it(job, change, reused):
    job.kill(*CALIBRATE)
    change(job)
    assert job.finish(*CALIBRATE) == reused


def test_rerun_on_a_finished_model(job):
    first = tool_json("convert", job.source, job.out)
    before = writings(job.out)
    second = tool_json("convert", job.source, job.out)
    assert (first["was_finished"], second["was_finished"]) == (False, True)
    assert (second["tensors"], second["file_bytes"]) == (first["tensors"], first["file_bytes"])
    assert writings(job.out) == before
    convert(job.source, job.out, "--force")
    assert not writings(job.out) & before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda source, out: change_one_weight(source), "weights have changed"),
        (lambda source, out: change_one_weight(source, "model.norm.weight"), "have changed"),
        (lambda source, out: update_json(source / "config.json", new=1), "not this source"),
        (lambda source, out: flip(out / "layer01.safetensors", -1), "damaged"),
    ],
)
@pytest.mark.slow
def test_finished_model_that_does_not_match(refuse, source, converted, change, reason):
    change(source, converted)
    refuse(source, reason, "--force", to=[converted])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_signal_says_how_to_go_on(job, number):
    def restore():  # a shell starts background jobs with Ctrl-C ignored
        signal.signal(number, signal.SIG_DFL)

    fault = f"{AFTER_TWO_LAYERS} {number:d}"
    result = faulty_convert(fault, job.source, job.out, "--json", code=-number, preexec_fn=restore)
    assert "same command" in result.stderr
    assert "same command" in json.loads(result.stdout)["error"]
    assert job.finish() == FILES - {"globals.safetensors"}


def test_second_conversion_is_refused(job, converted):
    first = job.pause()
    try:
        for options in ([], ["--force", "--preset", "int4"]):
            refusal = tool("convert", job.source, job.out, *options, code=3).stderr
            assert "another conversion" in refusal
    finally:
        first.send_signal(signal.SIGCONT)
        first.communicate()
    assert first.returncode == 0
    assert contents(job.out) == contents(converted)


@pytest.mark.parametrize("size", [1000, None], ids=["shrinks", "changes"])
def test_source_that_changes_under_a_run(job, size):
    weights = job.source / "model.safetensors"
    content = weights.read_bytes()
    process = job.pause()
    weights.write_bytes(content[:size])
    process.send_signal(signal.SIGCONT)
    _, message = process.communicate()
    assert process.returncode == 3
    assert all(word in message for word in (str(weights), "while it was", "same command"))
    weights.write_bytes(content)
    assert job.finish() == FILES - {"globals.safetensors"}


def test_earlier_work_survives_a_bad_weight(tmp_path):
    tensors = {UP: gaussian(4, 64), "model.norm.weight": gaussian(64)}
    job = Job(write_tensors(tmp_path / "source", tensors), tmp_path / "out")
    job.kill(at="sync 1")
    write_tensors(job.source, tensors | {"model.norm.weight": np.full(64, np.nan, np.float32)})
    tool("convert", job.source, job.out, code=3)
    write_tensors(job.source, tensors)
    assert job.finish() == {"layer00.safetensors"}
