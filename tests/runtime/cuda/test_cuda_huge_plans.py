"""Placements of huge models, from sparse files. bench/planning.py has the timings."""

from checkpoints import read_json
from programs import tool_json

from fixtures.sparse_models import write_sparse_model

PLACED = ["--vram", "80GB", "--context", 8192]


def assert_padded(planned, exact):
    """By rows' padding and the driver's pages."""
    assert exact <= planned < 1.02 * exact


def test_gpt_oss_fits_one_gpu_with_its_experts_packed(tmp_path):
    source = tmp_path / "source"
    write_sparse_model(source, "gpt-oss-120b")
    plan = tool_json("inspect", source, *PLACED)["placement"]
    assert (plan["fits"], plan["pinned_bytes"], len(plan["experts"])) == (True, 0, 36)
    for layer in plan["experts"]:
        assert_padded(layer["bytes"], 128 * 3 * 2880 * 2880 * 4.25 / 8)
    kept = ["--dry-run", "--rule", "*=keep", *PLACED]
    assert tool_json("convert", source, tmp_path / "out", *kept)["placement"] == plan


def test_deepseek_has_the_small_cache_and_leaves_out_its_further_layer(tmp_path):
    source = tmp_path / "source"
    write_sparse_model(source, "deepseek-v3")
    files = read_json(source / "model.safetensors.index.json")["weight_map"]
    assert (len(files), len(set(files.values()))) == (91_991, 163)
    plan = tool_json("convert", source, tmp_path / "out", "--dry-run", "--rule", "*=keep", *PLACED)[
        "placement"
    ]
    assert plan["fits"]
    assert_padded(plan["cache_bytes"], 61 * 8192 * 576 * 2)
    assert [layer["layer"] for layer in plan["experts"]] == list(range(3, 61))
    assert {layer["place"] for layer in plan["experts"]} == {"device", "host"}
    for layer in plan["experts"]:
        assert_padded(layer["bytes"], 256 * 3 * 2048 * 7168)
