"""Several ranks on one machine give the results of one process."""

import json
import os
import shutil
import signal

import pytest
from checkpoints import UP, contents, convert, writings
from programs import BUILD, execute, faulty_convert, tool, tool_json, tool_path

from fixtures.portable_models import write_portable
from fixtures.tiny_models import write_model
from tests.convert.test_resume import CALIBRATE
from tests.verify.test_damage import flip

pytestmark = pytest.mark.skipif(
    not (shutil.which("mpirun") and (BUILD / "lib" / "librequant-mpi.so").exists()),
    reason="needs Open MPI, and a build that found it",
)

SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Shared memory alone: looking for networks is slow.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "LSAN_OPTIONS": "detect_leaks=0",  # Open MPI has its own
}


def mpirun(*commands, **options):
    """Each command is the words for one rank."""
    words = [word for command in commands for word in (":", "-n", 1, *command)]
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none"]
    return execute(launcher + words[1:], env=SETTINGS, **options)


def on_ranks(count, name, *arguments, **options):
    return json.loads(mpirun(*[[tool_path(name), *arguments, "--json"]] * count, **options).stdout)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A source of nine layers, and its conversion by one process."""
    directory = tmp_path_factory.mktemp("deep")
    write_model(directory / "source", "qwen3_moe", num_hidden_layers=9, vocab_size=64)
    return directory / "source", convert(directory / "source", directory / "alone")


def test_three_ranks_give_the_bytes_of_one_process(deep, tmp_path):
    source, alone = deep
    result = on_ranks(3, "convert", source, tmp_path / "out")
    assert contents(tmp_path) == {"out": None} | {f"out/{n}": c for n, c in contents(alone).items()}
    assert result["tensors"] == tool_json("convert", source, alone)["tensors"]
    assert on_ranks(2, "convert", source, tmp_path / "out")["was_finished"]


def test_ranks_share_the_search_for_trellis_codes(source, tmp_path):
    on_ranks(2, "convert", source, tmp_path / "out", "--preset", "trellis6")
    alone = convert(source, tmp_path / "alone", "--preset", "trellis6")
    assert contents(tmp_path / "out") == contents(alone)


@pytest.mark.parametrize(("victim", "ranks"), [(0, 3), (2, 2), (1, 1)])
@pytest.mark.slow
def test_rank_that_is_killed(deep, tmp_path, victim, ranks):
    source, alone = deep
    out = tmp_path / "out"
    commands = [[tool_path("convert"), source, out] for _ in range(3)]
    commands[victim][:1] = ["env", "FAULT=sync 2 9", BUILD / "tests" / "faulty_convert"]
    assert mpirun(*commands, code=None).returncode == 128 + signal.SIGKILL
    assert not out.exists()
    begun = writings(tmp_path / ".out.requant-partial")
    assert on_ranks(ranks, "convert", source, out)["resumed_files"] >= 2
    assert contents(out) == contents(alone)
    assert len(begun - writings(out)) <= 2


@pytest.mark.slow
def test_ranks_resume_what_one_process_began(deep, tmp_path):
    source, alone = deep
    faulty_convert("sync 4 9", source, tmp_path / "out", code=-signal.SIGKILL)
    assert on_ranks(3, "convert", source, tmp_path / "out")["resumed_files"] == 4
    assert contents(tmp_path / "out") == contents(alone)


@pytest.mark.slow
def test_ranks_that_disagree_are_refused(deep, tmp_path):
    command = [tool_path("convert"), deep[0], tmp_path / "out"]
    assert "disagree" in mpirun(command, [*command, "--method", "rtn"], code=3).stderr


@pytest.mark.slow
def test_calibration_falls_to_one_rank(source, tmp_path):
    on_ranks(2, "convert", source, tmp_path / "out", *CALIBRATE, "--threads", 2)
    alone = convert(source, tmp_path / "alone", *CALIBRATE, "--threads", 2)
    assert contents(tmp_path / "out") == contents(alone)


@pytest.mark.slow
def test_verification(deep, tmp_path):
    source, alone = deep
    arguments = ["verify", alone, "--source", source, "--min-sqnr", 30]
    assert on_ranks(3, *arguments, code=1) == tool_json(*arguments, code=1)
    model = shutil.copytree(alone, tmp_path / "model")
    flip(model / "layer00.safetensors", -1)
    os.truncate(model / "layer04.safetensors", 5)
    flip(model / "layer08.safetensors", -1)
    report = on_ranks(3, "verify", model, code=1)
    assert report == tool_json("verify", model, code=1)
    assert len(report["failures"]) == 3


def test_tools_need_no_mpi(source, tmp_path):
    alone = shutil.copy(tool_path("convert"), tmp_path)
    assert "mpi" not in execute(["ldd", alone]).stdout.replace(str(tmp_path), "")
    execute([alone, source, tmp_path / "out"])
    tool("inspect", tmp_path / "out", "--tensor", UP)
    refusal = execute([alone, source, tmp_path / "more"], code=3, env={"OMPI_COMM_WORLD_SIZE": "2"})
    assert "no MPI" in refusal.stderr


@pytest.mark.parametrize("split", [[], ["--shard-size", "100KB"]])
def test_ranks_write_one_gguf(tmp_path, split):
    source = write_portable(tmp_path / "source", "llama", num_hidden_layers=5)
    alone = tool_json("convert", source, tmp_path / "alone" / "out.gguf", *split)
    together = on_ranks(3, "convert", source, tmp_path / "together" / "out.gguf", *split)
    assert together["tensors"] == alone["tensors"]
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")
