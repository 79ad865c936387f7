"""requant-verify --text takes bf16 products only where they leave the KL as it is."""

import shutil
from pathlib import Path

import decoder
import pytest
from checkpoints import HEAD, by_name, convert, write_tensors
from programs import HAS_BF16, tool_json

from fixtures.tiny_models import write_model

TEXT = Path(__file__).parents[2] / "fixtures" / "demo.txt"
SIZES = {"hidden_size": 264, "intermediate_size": 200, "num_hidden_layers": 2}


def verify(source, *words, tokens=512):
    return tool_json("verify", *words, "--source", source, "--text", TEXT, "--max-tokens", tokens)


def in_bf16(source, model):
    report = verify(source, model)
    if report["model"]["precision"] == "f32":
        assert not HAS_BF16
        pytest.skip("this processor has no units for bf16")
    return report


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_only_a_coarse_model_is_rounded(tmp_path, family):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True, **SIZES)
    int4, int8 = (convert(source, tmp_path / name, "--preset", name) for name in ("int4", "int8"))
    quick = in_bf16(source, int4)
    exact = verify(source, int4, int8, "--device", "reference")["models"]
    assert exact[0]["model"]["precision"] == "f32"
    assert quick["model"]["kl_mean"] != exact[0]["model"]["kl_mean"]
    assert quick["model"]["kl_mean"] == pytest.approx(exact[0]["model"]["kl_mean"], rel=0.02)
    for name, tensor in by_name(exact[0]["tensors"]).items():
        if tensor["encoding"].startswith("int4") and "output_sqnr_db" in tensor:
            found = by_name(quick["tensors"])[name]["output_sqnr_db"]
            assert found == pytest.approx(tensor["output_sqnr_db"], abs=0.3)

    together = verify(source, int4, int8, source)["models"]
    assert [report["model"] for report in together[:2]] == [quick["model"], exact[1]["model"]]
    assert together[2]["model"]["kl_mean"] == 0
    assert verify(source, int4, tokens=400)["model"]["precision"] == "f32"


def test_a_head_that_cannot_bear_rounding_stays_in_f32(tmp_path):
    """A vector that is added to every row changes no prediction, but takes the rows' digits."""
    plain, source = tmp_path / "plain", tmp_path / "source"
    write_model(plain, "llama", tokenizer=True, **SIZES)
    tensors = decoder.load_file(plain / "model.safetensors")
    head = tensors[HEAD].astype("f4")
    write_tensors(shutil.copytree(plain, source), tensors | {HEAD: head + 200 * head[0]})
    model = convert(source, tmp_path / "int4", "--preset", "int4", "--rule", f"{HEAD}=keep")
    quick, exact = in_bf16(source, model), verify(source, model, "--device", "reference")
    assert quick["model"]["kl_mean"] == pytest.approx(exact["model"]["kl_mean"], rel=0.02)
