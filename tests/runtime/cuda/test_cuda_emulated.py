"""The CUDA back end's own sources, run on the emulator beside this file. No GPU is involved."""

import itertools
import re

import numpy as np
import pytest
from checkpoints import LATER_ENCODINGS, UP, convert, logits, random_tokens, read_json, run
from programs import SANITIZED, driver, emulated, tool, tool_json

from fixtures.tiny_models import write_model

FAMILIES = ["llama", "qwen2", "qwen3"]

# The last tokens give a tile of positions to each of seven warps.
TOKENS = random_tokens(100)

# The emulator's time goes with the number of rows.
SMALL = {"hidden_size": 70, "intermediate_size": 45, "head_dim": 10, "vocab_size": 37}


def assert_close(actual, expected, tolerance):
    """By the squared error at the worst position. A NaN on either side fails."""
    errors = np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)
    assert errors.max() < tolerance


def fails_on_gpu(model, **gpu):
    return run(model, [1], "--device", "cuda", code=3, env=emulated(**gpu))["error"]


@pytest.mark.parametrize(
    "part",
    [
        "products",
        "sampling",
        "attention",
        "models",
        "families",
        "features",
        "mixtures",
        "sequences",
        "watching",
        "hosting",
        "calibration",
    ],
)
def test_kernels_match_the_reference(part, tmp_path):
    options = ["--quick", part, "--report", tmp_path / "report.json"]
    driver("gpu-check-emulated", *options, env=emulated())
    report = read_json(tmp_path / "report.json")
    assert (report["device"], report["ok"]) == ("cuda-emulated", True)
    assert len(report["checks"]) >= (6 if part == "hosting" else 8)
    assert all(check["error"] <= check["tolerance"] for check in report["checks"])


@pytest.mark.parametrize(
    ("family", "encoding"),
    [
        *itertools.product(FAMILIES, ["int8", "int4", "fp8", "unary", "f16", "bf16", "f32"]),
        *zip(FAMILIES, ["int3", "int5", "int6"], strict=True),
    ],
)
def test_tokens_one_by_one_give_the_reference_logits(family, encoding, tmp_path):
    write_model(tmp_path / "source", family, **SMALL)
    rules = ["*_proj.weight", "*embed_tokens.weight"] + ["lm_head.weight"] * (family != "qwen2")
    options = [word for glob in rules for word in ("--rule", f"{glob}={encoding}")]
    model = convert(tmp_path / "source", tmp_path / "model", *options)
    tokens = [token % SMALL["vocab_size"] for token in TOKENS]
    result = driver("token_logits", model, "cuda", tmp_path / "logits", *tokens, env=emulated())
    assert result.stdout == "cuda-emulated\n"
    actual = np.fromfile(tmp_path / "logits", np.float32).reshape(len(tokens), -1)
    assert_close(actual, logits(model, tokens, "reference"), 1e-5)


@pytest.mark.parametrize(
    ("family", "preset"),
    [("gpt2", None), ("gpt2", "fp8"), ("gemma2", None), ("gemma2", "int4"), ("gemma3", "int8")],
)
def test_gpt2_and_gemma_give_the_reference_logits(family, preset, tmp_path):
    """The text is longer than Gemma's window of 21. GPT-2's queries and keys end inside one of
    fp8's blocks, so the plan has to know that its slices are decoded."""
    sizes = {"n_embd": 70, "n_inner": 45, "vocab_size": 37} if family == "gpt2" else SMALL
    model = tmp_path / "source"
    write_model(model, family, **sizes)
    if preset:
        model = convert(model, tmp_path / "model", "--preset", preset)
    tokens = [token % sizes["vocab_size"] for token in TOKENS[:26]]
    expected = logits(model, tokens, "reference")
    driver("token_logits", model, "cuda", tmp_path / "logits", *tokens, env=emulated())
    one_by_one = np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape)
    assert_close(one_by_one, expected, 1e-5)
    assert_close(logits(model, tokens, "cuda", env=emulated()), expected, 2e-3)

    planned = tool_json("inspect", model, "--vram", "1GB")["placement"]["device_bytes"]
    result = tool("run", model, "--tokens", 1, "-n", 1, "--device", "cuda", env=emulated(peak=1))
    assert f"a peak of {planned} bytes" in result.stderr


GGUF_TYPES = [
    *(f"Q{bits}_K" for bits in range(2, 7)),
    *("IQ4_NL", "IQ4_XS", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
]


def test_gguf_types_run_packed_as_planned(tmp_path):
    """GPT-2 brings a fused matrix, a table of positions and a tied head."""
    source = tmp_path / "source"
    write_model(source, "gpt2", n_embd=256, n_inner=256, n_head=2, n_layer=3, vocab_size=37)
    modules = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    names = [f"{layer}.{module}" for layer in range(3) for module in modules]
    types = dict(zip(names, GGUF_TYPES, strict=True)) | {"wte": "Q6_K", "wpe": "Q5_K"}
    rules = [f"--rule=*{name}.weight=gguf:{kind}" for name, kind in types.items()]
    model = convert(source, tmp_path / "model", *rules)
    for tokens, tolerance in ([5, 3], 1e-5), ([5, 3, 8, 30, 2], 2e-3):
        actual = logits(model, tokens, "cuda", env=emulated())
        assert_close(actual, logits(model, tokens, "reference"), tolerance)

    report = tool_json("inspect", model, "--vram", "1GB")
    result = tool("run", model, "--tokens", 1, "-n", 1, "--device", "cuda", env=emulated(peak=1))
    assert f"a peak of {report['placement']['device_bytes']} bytes" in result.stderr
    assert "no kernel" not in result.stderr
    # Rows of one block take the most padding. Any one matrix in f32 would add a quarter.
    assert report["placement"]["dense_bytes"] < 1.15 * report["bytes"]


def test_later_encodings_run_packed_as_planned(tmp_path):
    source = tmp_path / "source"
    write_model(source, "gpt2", n_embd=96, n_inner=64, n_head=2, n_layer=4, vocab_size=37)
    modules = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    names = [f"{layer}.{module}" for module in modules for layer in range(4)]
    types = dict(zip(names, LATER_ENCODINGS, strict=False)) | {"wte": "nvfp4", "wpe": "mxfp4"}
    rules = [f"--rule=*{name}.weight={kind}" for name, kind in types.items()]
    model = convert(source, tmp_path / "model", *rules)
    for tokens, tolerance in ([5, 3], 1e-5), ([5, 3, 8, 30, 2], 2e-3):
        actual = logits(model, tokens, "cuda", env=emulated())
        assert_close(actual, logits(model, tokens, "reference"), tolerance)

    planned = tool_json("inspect", model, "--vram", "1GB")["placement"]["device_bytes"]
    result = tool("run", model, "--tokens", 1, "-n", 1, "--device", "cuda", env=emulated(peak=1))
    assert f"a peak of {planned} bytes" in result.stderr
    assert "no kernel" not in result.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_prefill_gives_the_reference_logits(converted, capability):
    env = emulated(capability=capability)
    actual = logits(converted, TOKENS[:21], "cuda", env=env)
    assert_close(actual, logits(converted, TOKENS[:21], "reference"), 2e-3)


def test_kernels_for_an_earlier_chip_are_not_chained(converted):
    def tokens(**gpu):
        return run(converted, [7, 8], "--device", "cuda", "-n", 3, env=emulated(**gpu))["tokens"]

    assert tokens(capability=90, ptx=80) == tokens(capability=90)


def test_a_misspelt_switch_is_refused(converted):
    env = emulated() | {"REQUANT_CUDA_CHAINING": "of"}
    error = run(converted, [1], "--device", "cuda", code=2, env=env)["error"]
    assert "REQUANT_CUDA_CHAINING is 'of'" in error


def test_a_switch_takes_attention_off_the_tensor_cores(tmp_path):
    """Both kernels have split the cache by the last token."""
    write_model(tmp_path, "qwen3", **SMALL, num_hidden_layers=1)
    tokens = [token % SMALL["vocab_size"] for token in random_tokens(135)]
    expected = logits(tmp_path, tokens, "reference")
    results = []
    for setting in ("on", "off"):
        env = emulated() | {"REQUANT_CUDA_TENSOR_ATTENTION": setting}
        driver("token_logits", tmp_path, "cuda", tmp_path / setting, *tokens, env=env)
        results.append(np.fromfile(tmp_path / setting, np.float32).reshape(expected.shape))
        assert_close(results[-1], expected, 1e-5)
    assert not np.array_equal(*results)


def test_a_large_vocabulary_is_sampled_in_slices_as_planned(tmp_path):
    write_model(tmp_path, "llama", **SMALL | {"vocab_size": 9000}, num_hidden_layers=1)
    options = ["--temperature", 0.9, "--top-k", 20, "--top-p", 0.9, "--seed", 5, "-n", 4]
    expected = run(tmp_path, [7], "--device", "reference", *options)["tokens"]
    for setting in ("on", "off"):
        env = emulated() | {"REQUANT_CUDA_SLICED_SAMPLING": setting}
        assert run(tmp_path, [7], "--device", "cuda", *options, env=env)["tokens"] == expected

    planned = tool_json("inspect", tmp_path, "--vram", "1GB")["placement"]["device_bytes"]
    result = tool("run", tmp_path, "--tokens", 1, "-n", 1, "--device", "cuda", env=emulated(peak=1))
    assert f"a peak of {planned} bytes" in result.stderr


def test_decoding_continues_a_prefill_on_many_processors(tmp_path):
    write_model(tmp_path, "qwen3", **SMALL, num_hidden_layers=1, num_attention_heads=2)
    prompt = [token % SMALL["vocab_size"] for token in random_tokens(225)]
    env = emulated(processors=132)
    decoded = run(tmp_path, prompt, "--device", "cuda", "-n", 5, env=env)["tokens"]
    expected = logits(tmp_path, prompt + decoded[:-1], "reference")[-5:]
    assert np.all(expected.max(axis=-1) - expected[range(5), decoded] < 0.05)


def test_sampling_follows_the_seed(converted):
    options = ["--temperature", 0.9, "--top-k", 20, "--top-p", 0.9, "--seed", 5, "-n", 6]
    report = run(converted, [7, 8], "--device", "auto", *options, env=emulated())
    assert report["device"] == "cuda-emulated"
    assert report["tokens"] == run(converted, [7, 8], "--device", "reference", *options)["tokens"]
    assert report["load_bytes"] == tool_json("inspect", converted)["bytes"]
    assert report["load_seconds"] > 0


def test_the_repetition_penalty_follows_the_text(converted):
    def tokens(device, *options):
        return run(converted, [7, 8], "--device", device, "-n", 12, *options, env=emulated())[
            "tokens"
        ]

    options = ["--repetition-penalty", 0.1]
    assert tokens("cuda", *options) == tokens("reference", *options) != tokens("reference")


def test_kernels_are_checked_on_a_model_larger_than_the_gpu(tmp_path):
    write_model(tmp_path, "llama", num_hidden_layers=5)
    scratch, weights = 2 << 20, tool_json("inspect", tmp_path)["bytes"]
    env = emulated(memory=scratch + weights // 2)
    report = tool_json("verify", tmp_path, "--kernels", "--device", "cuda", env=env)
    assert (report["ok"], report["device"]) == (True, "cuda-emulated")
    assert "matvec bf16" in [kernel["name"] for kernel in report["kernels"]]


def test_an_encoding_without_a_kernel_is_decoded(tmp_path):
    write_model(tmp_path, "qwen3", dtype=np.float64)
    arguments = [tmp_path, "--tokens", "1,2", "-n", 3, "--device"]
    result = tool("run", *arguments, "cuda", env=emulated())
    assert result.stderr.count("no kernel for f64") == 1
    assert result.stdout == tool("run", *arguments, "reference").stdout


def test_upload_checks_hashes(converted):
    path = converted / read_json(converted / "manifest.json")["tensors"][UP]["file"]
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert re.search(r"layer00\.safetensors: \S+_proj\.weight is damaged", fails_on_gpu(converted))


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"driver": 0}, "needs an NVIDIA driver"),
        ({"driver": 12040}, "driver is too old: it runs CUDA 12.4, and this build needs 13.0"),
        ({"capability": 75}, "compute capability 7.5"),
    ],
)
def test_an_unusable_gpu_is_refused_or_passed_over(converted, gpu, message):
    assert message in fails_on_gpu(converted, **gpu)
    env = emulated(**gpu)
    result = tool("run", converted, "--tokens", 1, "-n", 1, "--device", "auto", env=env)
    assert re.search(rf"device: cpu \(.*{message}", result.stderr)


def test_too_little_memory_names_the_bytes(converted):
    needed = tool_json("inspect", converted, "--vram", 1)["placement"]["device_bytes"]
    error = fails_on_gpu(converted, memory=needed - 1)
    sizes = re.search(r"GPU memory: .*\((\d+) bytes\) needed, .*\((\d+) bytes\) free", error)
    assert int(sizes[1]) == needed
    assert 0.9 * needed < int(sizes[2]) < needed


def test_a_failed_launch_names_the_kernel(converted):
    assert "qkv: CUDA cannot launch a kernel" in fails_on_gpu(converted, max_threads=256)


def test_a_head_that_is_too_wide_is_refused(tmp_path):
    write_model(tmp_path, "qwen3_5_text", linear_key_head_dim=258)
    assert "linear_key_head_dim of at most 256" in fails_on_gpu(tmp_path)


def test_gpu_check_reports_times(tmp_path):
    driver("gpu-check-emulated", "--quick", "benchmark", "--report", tmp_path / "report.json")
    entry, hybrid = read_json(tmp_path / "report.json")["benchmarks"]
    assert hybrid["experts"] == "host"
    assert min(hybrid["share_of_pcie"], hybrid["decode_kernel_us"]["fetch"]) > 0
    times = [*entry["decode_kernel_us"].values(), *entry["prefill_kernel_ms"].values()]
    assert len(times) == 14
    assert min(*times, entry["decode_tok_s"], entry["prefill_share_of_cublas"]) > 0
    assert entry["plain_decode_tok_s"] > 0
    assert [batch["tokens"] for batch in entry["small_batches"]] == [2, 4, 8]
    for batch, way in itertools.product(entry["small_batches"], ["fused", "plain"]):
        assert min(batch[way]["step_ms"], *batch[way]["kernel_ms"].values()) > 0

    (long,) = read_json(tmp_path / "report.json")["long_contexts"]
    assert long["cache_bytes_per_token"] == 2 * 32 * 2 * (long["position"] + 1)
    assert long["bytes_per_token"] > long["cache_bytes_per_token"]
    for way in ("simple_attention", "tensor_attention"):
        assert min(long[way]["decode_tok_s"], long[way]["attention_us"]) > 0
    for way in ("simple_sampling_us", "sliced_sampling_us"):
        assert len(long[way]) == 4
        assert min(long[way].values()) > 0


def test_gpu_check_times_calibration(tmp_path):
    driver("gpu-check-emulated", "--quick", "calibration-time", "--report", tmp_path / "times.json")
    entries = read_json(tmp_path / "times.json")["calibration"]
    assert [entry["encoding"] for entry in entries] == ["int4:g64", "int8:g128", "trellis4"]
    for entry in entries:
        steps = [entry[f"{step}_seconds"] for step in ("summing", "factoring", "rounding")]
        assert min(steps) > 0
        assert entry["model_seconds"] == pytest.approx(entry["layers"] * sum(steps), rel=1e-3)


def test_gpu_check_fails_without_a_gpu():
    result = driver("gpu-check-emulated", code=3, env=emulated(driver=0))
    assert "there is no GPU to check" in result.stderr


def test_the_emulator_runs_a_right_kernel():
    assert driver("emulator_faults", "none").stderr == ""


needs_sanitizers = pytest.mark.skipif(not SANITIZED, reason="only the sanitized build sees this")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no-barrier", "wrong result"),
        ("no-wait", "wrong result"),
        ("skipped-barrier", "skip a barrier"),
        ("divergent-shuffle", "diverge"),
        ("early-read", "before it waits"),
        ("host-pointer", "reads host memory"),
        ("allocation-in-capture", "during a capture"),
        ("many-threads", "cudaErrorInvalidConfiguration"),
        ("much-shared", "cudaErrorInvalidValue"),
        pytest.param("host-read", "SEGV", marks=needs_sanitizers),
        pytest.param("misaligned", "misaligned address", marks=needs_sanitizers),
        pytest.param("global-overrun", "use-after-poison", marks=needs_sanitizers),
        pytest.param("shared-overrun", "heap-buffer-overflow", marks=needs_sanitizers),
    ],
)
def test_the_emulator_catches(mistake, message):
    result = driver("emulator_faults", mistake, code=None)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize("pattern", ["hand-over", "hand-over-in-one-thread", "neighbours", "sum"])
def test_the_emulator_lets_blocks_share_memory_properly(pattern):
    assert driver("emulator_races", pattern).stderr == ""


def test_the_emulator_changes_the_order_of_blocks():
    orders = driver("emulator_races", "neighbours").stdout.splitlines()
    assert len(set(orders)) == len(orders) > 1
    assert all(sorted(order) == list("01234567") for order in orders)


@pytest.mark.skipif(SANITIZED, reason="only the plain build sees this")
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("read-after-write", "reads what another writes"),
        ("write-after-read", "writes what another reads"),
        ("copy-after-write", "reads what another writes"),
        ("two-writers", "writes what another writes"),
        ("read-of-a-sum", "reads what another updates"),
        ("no-release", "reads what another writes"),
        ("no-acquire", "reads what another writes"),
        ("no-barrier-before", "reads what another writes"),
        ("no-barrier-after", "reads what another writes"),
        ("write-after-release", "reads what another writes"),
        ("another-atomic", "reads what another writes"),
    ],
)
def test_the_emulator_catches_a_race_between_blocks(mistake, message):
    result = driver("emulator_races", mistake, code=None)
    assert result.returncode != 0
    assert f"a block {message}, with no fence" in result.stderr
