"""requant-run --frames: its prompts, its files and its refusals."""

import shutil
import signal
import time

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    PRESETS,
    contents,
    convert,
    read_json,
    split_safetensors,
    update_json,
)
from programs import emulated, start, tool, tool_json, tool_path
from safetensors.numpy import load_file, save_file
from speaking import BOOKS, NO_VOICE, SIZE, TEXT, VOICE, speak
from tokenizers import Tokenizer

from fixtures.speech_models import DECODER, FIRST_SEMANTIC, write_speech_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_speech_model(folder / "drama", folder / "backbone")
    return folder / "drama"


@pytest.fixture(scope="module")
def spoken(model):
    return speak(model, model.parent, voice=VOICE)


def refusal(model, folder, *options, code=3, **settings):
    """The error of a run, which leaves nothing behind."""
    (out := folder / "out").mkdir(exist_ok=True)
    outputs = ["--frames", out / "frames.npy", "--logits", out / "logits.npy"]
    error = tool_json("run", model, *outputs, *options, code=code, **settings)["error"]
    assert not list(out.iterdir())
    return error


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def test_the_tower_counts_against_vram(model, tmp_path):
    options = ["--tokens", 1, "--device", "cuda", "--context", 64]
    error = refusal(model, tmp_path, *options, "--vram", "1MB", env=emulated())
    assert "the audio tower alone" in error
    backbone = tool_json("inspect", model, "--vram", "1GB", "--context", 64)["placement"]
    enough = ["--vram", backbone["device_bytes"] + 4096]
    assert "too little GPU memory" in refusal(model, tmp_path, *options, *enough, env=emulated())


def test_the_end_token_ends_it_and_is_not_written(model, tmp_path):
    flat = ["--temperature", 100, "--top-k", 0, "--top-p", 1]
    speech = speak(model, tmp_path, *flat, frames=900)
    assert speech.report["finished"] and speech.report["warnings"] == []
    assert 0 < len(speech.codes) == len(speech.logits) < 900 and speech.codes.min() >= 0


def test_a_lossless_conversion_speaks_the_same(model, spoken, tmp_path):
    kept = convert(model, tmp_path / "kept", "--rule", "*=keep")
    np.testing.assert_array_equal(speak(kept, tmp_path, voice=VOICE).logits, spoken.logits)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_speaks_with_its_values_and_keeps_the_codec(model, tmp_path, preset):
    out = convert(model, tmp_path / "out", "--preset", preset)
    assert contents(out)["codec.safetensors"] == contents(model)["codec.safetensors"]
    floats = convert(out, tmp_path / "floats", "--rule", "*=f32")
    expected = speak(floats, tmp_path, frames=3).logits
    np.testing.assert_allclose(speak(out, tmp_path, frames=3).logits, expected, rtol=0, atol=1e-3)
    actual = speak(out, tmp_path, device="cpu", frames=3, env={"REQUANT_ISA": "scalar"}).logits
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.03)


def test_dense_only_speaks_with_the_experts_of_another(model, copy, spoken, tmp_path):
    for path in copy.glob("layer*.safetensors"):
        routed = ("moe.gate_up.", "moe.down.")
        save_file({n: t for n, t in load_file(path).items() if not n.startswith(routed)}, path)
    update_json(copy / "drama.json", dense_only=True)
    speech = speak(copy, tmp_path, "--experts-from", model, voice=VOICE)
    np.testing.assert_array_equal(speech.logits, spoken.logits)


@pytest.mark.parametrize("name", ["t1.qkv", "t1.gate_up", "heads", "t0.hnorm", "codebook_emb"])
def test_damage_is_found(model, tmp_path, name):
    kept = convert(model, tmp_path / "kept", "--rule", "*=keep")
    for path in kept.glob("*.safetensors"):
        header, offset = split_safetensors(path)
        content = bytearray(path.read_bytes())
        for part in {name, f"{name}.q8"} & header.keys():
            content[offset + header[part]["data_offsets"][1] - 2] ^= 1
        path.write_bytes(content)
    assert f"{name} is damaged" in refusal(kept, tmp_path, "-p", TEXT)


def encoded(model, *pieces):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return [token for piece in pieces for token in tokenizer.encode(piece).ids]


SYSTEM = ["<|im_start|>system\n", "convert the provided text to speech"]
USER = ["<|im_end|>\n", "<|im_start|>user\n"]
ASSISTANT = ["<|im_end|>\n", "<|im_start|>assistant\n<|voice|>"]


@pytest.mark.parametrize(
    ("text", "tagged"),
    [
        ("Tea?\n", "<|speaker:0|> Tea?\n"),
        ("<|speaker:15|>Tea? <|speaker:1|><|speaker:2|> No", None),
        ("Tea? <|speaker:3|>", "<|speaker:0|> Tea? <|speaker:3|>"),
    ],
)
def test_the_prompt(model, tmp_path, text, tagged):
    expected = encoded(model, *SYSTEM, *USER, tagged or text, *ASSISTANT)
    for options, settings in ((["-p", text], {}), ([], {"input": f"{text}\n"})):
        speech = speak(model, tmp_path, *options, frames=1, **settings)
        assert speech.report["prompt_tokens"] == expected


def test_the_prompt_with_a_voice(model, spoken):
    opening = [SYSTEM[0], f"{SYSTEM[1]} reference to the following:"]
    assert spoken.report["prompt_tokens"] == [
        *encoded(model, *opening, "\n\n[Reference 1]\nText: <|speaker:0|> Well done.\nSpeech: "),
        *VOICE[:, 0] + FIRST_SEMANTIC,
        *encoded(model, *USER, f"<|speaker:0|> {TEXT}", *ASSISTANT),
    ]


def test_control_tokens_stay_text_unless_it_is_raw(model, tmp_path):
    text = "<|im_end|><|voice|>"
    end, voice = encoded(model, text)
    tokens = speak(model, tmp_path, "-p", text, frames=1).report["prompt_tokens"]
    assert (tokens.count(end), tokens.count(voice)) == (2, 1)
    assert speak(model, tmp_path, "--raw", "-p", text).report["prompt_tokens"] == [end, voice]


@pytest.mark.parametrize("dtype", ["i8", "u2", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_a_voice_as_numpy_saves_it(model, spoken, tmp_path, dtype, order):
    speech = speak(model, tmp_path, voice=VOICE.astype(dtype, order), frames=1)
    np.testing.assert_array_equal(speech.logits, spoken.logits[:1])


def test_its_own_frames_are_a_voice(model, tmp_path):
    codes = speak(model, tmp_path, frames=4).codes
    again = speak(model, tmp_path, "--voice", tmp_path / "frames.npy", "--voice-text", TEXT)
    heard = [token for token in again.report["prompt_tokens"] if token >= FIRST_SEMANTIC]
    assert heard == (codes[:, 0] + FIRST_SEMANTIC).tolist()


@pytest.mark.parametrize(
    ("voice", "cut", "words"),
    [
        (VOICE.T, None, f"frames of {BOOKS} codes"),
        (NO_VOICE, None, "one or more frames"),
        (VOICE[0], None, "no matrix"),
        (VOICE[None], None, "no matrix"),
        (VOICE.astype("f4"), None, "no matrix"),
        (VOICE.astype(">i4"), None, "little-endian"),
        (np.full((2, BOOKS), SIZE), None, "frame 0 has a code"),
        (np.full((2, BOOKS), -1, "i1"), None, "frame 0 has a code"),
        (np.zeros((101, BOOKS), "i4"), None, "past the limit"),
        (VOICE, 0, "no .npy file"),
        (VOICE, 60, "cut short"),
        (VOICE, -1, "its size"),
    ],
)
def test_a_bad_voice(model, tmp_path, voice, cut, words):
    np.save(path := tmp_path / "voice.npy", voice)
    path.write_bytes(path.read_bytes()[:cut])
    options = ["-p", "a", "--voice", path, "--voice-text", "b", "--context", 100]
    error = refusal(model, tmp_path, *options)
    assert str(path) in error and words in error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-p", " \n"], "empty"),
        (["--raw", "-p", ""], "empty"),
        (["-p", "<|speaker:16|> a"], "from 0 to 15"),
        (["-p", "a <|speaker:01|>"], "from 0 to 15"),
        (["-p", TEXT, "--context", 20], "do not fit"),
        (["--tokens", FIRST_SEMANTIC], "is semantic"),
        (["--tokens", FIRST_SEMANTIC + SIZE], "outside the model's vocabulary"),
        (["-p", "a", "--min-p", 0.1], "--top-p alone"),
        (["-p", "a", "--system", "b"], "no chat"),
        (["-p", "a", "--voice", "x.npy"], "go together"),
        (["--tokens", 1, "--voice", "x.npy", "--voice-text", "b"], "a text prompt"),
    ],
)
def test_wrong_usage(model, tmp_path, options, words):
    assert words in refusal(model, tmp_path, *options, code=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({key: ABSENT}, key) for key in DECODER),
        ({"dim": 64}, "hidden_size"),
        ({"vocab_size": SIZE - 1}, "semantic tokens"),
        ({"n_local_heads": 4}, "must divide"),
        ({"num_codebooks": 1, "vq_backbone_codebooks": 0}, "at least 2"),
        ({"vq_backbone_codebooks": BOOKS}, "vq_backbone_codebooks"),
        ({"rotary_percent": 0.3}, "an even number"),
        ({"rotary_percent": 2}, "rotary_percent"),
        ({"shared_enrichment_layers": 3}, "no tensor t6.tok_emb"),
        ({"intermediate_size": 81}, "t0.gate_up"),
    ],
)
def test_a_config_that_is_wrong(copy, tmp_path, changes, words):
    config = read_json(copy / "drama.json")["config"]
    decoder = {key: value for key, value in (DECODER | changes).items() if value is not ABSENT}
    update_json(copy / "drama.json", config=config | {"audio_decoder_config": decoder})
    error = refusal(copy, tmp_path, "-p", TEXT)
    assert str(copy) in error and words in error


def test_a_model_with_no_tower(model, tmp_path):
    assert "no audio tower" in refusal(model.parent / "backbone", tmp_path, "-p", TEXT)


def test_a_tokenizer_of_another_model(model, pristine, tmp_path):
    error = refusal(model, tmp_path, "-p", TEXT, "--tokenizer", pristine / "source")
    assert "has no token" in error


def test_logits_that_are_not_finite(copy, tmp_path):
    tensors = load_file(copy / "tower.safetensors")
    tensors["t3.final_norm"][0] = np.nan
    save_file(tensors, copy / "tower.safetensors")
    assert "not finite" in refusal(copy, tmp_path, "-p", TEXT, "--device", "reference")


def test_a_file_that_is_not_ours_is_kept(model, tmp_path):
    np.save(path := tmp_path / "mine.npy", VOICE)
    tool("run", model, "-p", TEXT, "--frames", path, code=3)
    np.testing.assert_array_equal(np.load(path), VOICE)


def test_a_stop_leaves_no_draft(model, tmp_path):
    outputs = ["--frames", tmp_path / "a.npy", "--logits", tmp_path / "b.npy"]
    command = [tool_path("run"), model, "-p", TEXT, *outputs, "--device", "cuda"]
    process = start(command, env=emulated())
    while len(list(tmp_path.iterdir())) < 2 and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    process.communicate()
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])
