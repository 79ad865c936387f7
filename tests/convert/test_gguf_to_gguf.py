"""A GGUF of any architecture keeps its metadata, and its tensors' names and order."""

import re

import gguf
import numpy as np
import pytest
from checkpoints import convert, gaussian, sqnr_db
from imatrices import write_imatrix
from llama_tools import needs_llama_cpp
from programs import execute, tool

from fixtures.portable_models import write_wide
from fixtures.tiny_gguf import (
    quantized,
    tokenizer_metadata,
    translate,
    write_from_hf,
    write_gguf,
    write_shards,
)
from tests.convert.test_to_gguf import CALIBRATE, HYBRID, Q4_K, stored, values_of
from tests.verify.test_damage import flip

OURS = r"GGUF\.|general\.(file_type|quantization_version)|split\.|quantize\.|requant\."
MATRICES = {
    "token_embd.weight": gaussian(40, 256),
    "blk.1.ssm_in.weight": gaussian(8, 256, seed=1, dtype=np.float16),
    "blk.0.ffn_up_exps.weight": gaussian(3, 8, 256, seed=2),
    "embed_tokens.weight": gaussian(8, 256, seed=3),
    "v.blk.0.attn_q.weight": gaussian(8, 256, seed=4),
}
LEFT_ALONE = {
    name: gaussian(*shape)
    for name, shape in {
        "position_embd.weight": (8, 256),
        "token_types.weight": (2, 256),
        "blk.0.attn_norm.weight": (256,),
        "blk.0.ssm_norm.weight": (2, 256),
        "blk.0.ffn_gate_inp.weight": (3, 256),
        "blk.0.ssm_conv1d.weight": (4, 256),
        "blk.0.ssm_a": (4, 256),
        "blk.0.time_mix_w1.weight": (4, 256),
        "blk.0.time_mix_lerp_fused.weight": (5, 1, 1, 256),
        "blk.0.one_row.weight": (1, 256),
        "v.patch_embd.weight": (4, 256),
    }.items()
}
ODD = {
    "blk.0.vector.weight": quantized("Q8_0", gaussian(256)),
    "blk.0.indices.weight": np.arange(512, dtype=np.int32).reshape(2, 256),
    "blk.0.three.bias": gaussian(3, dtype=np.float16),
}


def keys(path):
    """Each key that is the model's, as its bytes, in the file's order."""
    return [
        b"".join(part.tobytes() for part in field.parts)
        for key, field in gguf.GGUFReader(path).fields.items()
        if not re.match(OURS, key)
    ]


def assert_requantized(sources, outs, rounded):
    before, after = stored(*sources), stored(*outs)
    assert list(before) == list(after) and keys(sources[0]) == keys(outs[0])
    for name, tensor in after.items():
        assert tensor.shape.tolist() == before[name].shape.tolist(), name
        if name in rounded:
            assert tensor.tensor_type.name == "Q4_K", name
            assert sqnr_db(values_of(before[name]), values_of(tensor)) > 20, name
        else:
            assert tensor.tensor_type == before[name].tensor_type, name
            assert tensor.data.tobytes() == before[name].data.tobytes(), name
    tool("verify", outs[0])


@pytest.mark.parametrize(
    ("architecture", "alignment"), [("unheard-of", 128), ("bert", 32), ("mamba", 8), ("clip", 32)]
)
def test_an_architecture_that_we_do_not_run(tmp_path, architecture, alignment):
    metadata = {"z.last": [1.5, 2.5], ".block_count": 2, "a.long": "x" * 70_000, "a.flag": True}
    metadata |= {"a.words": ["", "é"], "general.file_type": 0, "quantize.imatrix.file": "old"}
    tensors = LEFT_ALONE | MATRICES | ODD
    source = write_gguf(tmp_path / "source.gguf", tensors, metadata, architecture, alignment)
    out = convert(source, tmp_path / "out.gguf", *Q4_K)
    assert_requantized([source], [out], MATRICES)
    assert "quantize.imatrix.file" not in gguf.GGUFReader(out).fields
    convert(out, tmp_path / "split.gguf", *Q4_K, "--shard-size", "5KB")
    assert_requantized([out], sorted(tmp_path.glob("split-*")), {})


def test_shards_become_one_file_beside_them(tmp_path):
    shards = write_shards(tmp_path / "model", [{}, MATRICES, LEFT_ALONE], {"a.key": 1})
    out = convert(shards[1], tmp_path / "model.gguf", *Q4_K, "--force")
    assert_requantized(shards, [out], MATRICES)
    assert not [key for key in gguf.GGUFReader(out).fields if key.startswith("split.")]


def test_an_importance_matrix_matches_by_name(tmp_path):
    source, name = write_gguf(tmp_path / "source.gguf", MATRICES), "blk.0.ffn_up_exps.weight"
    sums = np.ones((3, 256))
    for expert in range(3):
        sums[expert, expert::8] = 1e4
    write_imatrix(tmp_path / "imatrix.gguf", {name: sums})

    def weighted_errors(out, *options):
        values = values_of(stored(convert(source, tmp_path / out, *Q4_K, *options))[name])
        return np.sum((values - MATRICES[name]) ** 2 * sums[:, None], axis=(1, 2))

    weighted = weighted_errors("weighted.gguf", "--imatrix", tmp_path / "imatrix.gguf")
    assert (weighted < 0.8 * weighted_errors("plain.gguf")).all()


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gpt2", HYBRID])
def test_a_family_that_we_run_has_what_llama_quantize_rounds(tmp_path, family):
    pre = {"llama": "llama-bpe", "gpt2": "gpt-2"}.get(family, "qwen2")
    source = write_from_hf(write_wide(tmp_path / "hf", family), tmp_path / "source.gguf", pre)
    execute(["llama-quantize", "--pure", source, tmp_path / "theirs.gguf", "Q4_K", 1])
    rounded = [name for name, t in stored(tmp_path / "theirs.gguf").items() if t.tensor_type]
    assert_requantized([source], [convert(source, tmp_path / "out.gguf", *Q4_K)], rounded)


def fused(directory, path):
    """Writes the model with each layer's query, key and value in one tensor."""
    tensors, metadata, architecture = translate(directory)
    for layer in range(metadata[".block_count"]):
        pieces = [tensors.pop(f"blk.{layer}.attn_{piece}.weight") for piece in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(pieces)
    metadata |= tokenizer_metadata(directory, "llama-bpe", len(tensors["token_embd.weight"]))
    return write_gguf(path, tensors, metadata, architecture)


def test_a_fused_tensor_is_calibrated_as_its_pieces_are(tmp_path):
    directory = write_wide(tmp_path / "hf", "llama")
    apart = write_from_hf(directory, tmp_path / "apart.gguf", "llama-bpe")
    source = fused(directory, tmp_path / "fused.gguf")
    pieces = stored(convert(apart, tmp_path / "pieces.gguf", *Q4_K, *CALIBRATE))
    out = convert(source, tmp_path / "out.gguf", *Q4_K, *CALIBRATE)
    assert list(stored(out)) == list(stored(source)) and keys(out) == keys(source)
    joined = b"".join(pieces[f"blk.1.attn_{piece}.weight"].data.tobytes() for piece in "qkv")
    assert stored(out)["blk.1.attn_qkv.weight"].data.tobytes() == joined
    direct = stored(convert(directory, tmp_path / "direct.gguf", *Q4_K, *CALIBRATE))
    assert (
        pieces["blk.0.attn_q.weight"].data.tobytes() == direct["blk.0.attn_q.weight"].data.tobytes()
    )


def test_a_scale_beside_a_weight_stays_one(tmp_path):
    tensors, metadata, architecture = translate(write_wide(tmp_path / "hf", "qwen3"))
    rounded = [name for name, values in tensors.items() if values.ndim == 2]
    tensors["blk.0.ffn_up.scale"] = np.float32([0.25])
    source = write_gguf(tmp_path / "source.gguf", tensors, metadata, architecture)
    assert_requantized([source], [convert(source, tmp_path / "out.gguf", *Q4_K)], rounded)


def test_a_damaged_source_is_refused(tmp_path):
    source = write_gguf(tmp_path / "source.gguf", MATRICES)
    first = convert(source, tmp_path / "first.gguf", "--rule", "*=gguf:Q8_0")
    flip(first, stored(first)["token_embd.weight"].data_offset + 5)
    assert "token_embd.weight" in tool("convert", first, tmp_path / "second.gguf", code=3).stderr
    assert sorted(tmp_path.iterdir()) == [first, source]
