"""The fuzz targets and their seeds. As a program, it gives each target some minutes of CPU."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import imatrices
import jinja_samples
import numpy as np
import quantized
import replies
from checkpoints import convert, export, gaussian, split_safetensors, update_json, write_tensors
from programs import BUILD

from fixtures import (
    hybrid_models,
    published_tokenizers,
    quantized_models,
    tiny_gguf,
    tiny_models,
    tiny_tokenizers,
)

FINDINGS = Path(__file__).parent / "findings"
GLOBALS = "globals.safetensors"

# The files of a model that an input of each target is cut into.
TARGETS = {
    "safetensors": ["config.json", "model.safetensors"],
    "gguf": ["model.gguf"],
    "manifest": ["manifest.json"],
    "config": ["config.json"],
    "tokenizer": ["tokenizer_config.json", "tokenizer.json"],
    "template": ["chat_template.jinja", "conversation.json"],
    "ranks": ["tokenizer_config.json", "config.json", "tiktoken.model"],
    "chunks": ["manifest.json", GLOBALS],
    "imatrix": ["imatrix"],
    "request": ["request.json", "signs", "reply"],
}

SPECK = {
    "vocab_size": 8,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 2,
    "shared_expert_intermediate_size": 2,
    "mlp_only_layers": [],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 2,
}


def write_speck(directory, family, **changes):
    """A model so small that most of its bytes are headers."""
    usual = tiny_models.COMMON | tiny_models.FAMILIES[family]
    sizes = {key: value for key, value in SPECK.items() if key in usual}
    if "layer_types" in usual:
        sizes |= {"num_hidden_layers": 2, "layer_types": usual["layer_types"][:2]}
    tiny_models.write_model(directory, family, **sizes | changes)
    return directory


def as_input(directory, target):
    pieces = []
    for name in TARGETS[target]:
        content = (directory / name).read_bytes()
        if name.endswith(".json"):
            content = json.dumps(json.loads(content), ensure_ascii=False).encode()
        if name.endswith(".safetensors"):
            _, start = split_safetensors(directory / name)
            content = content[8:start] + b"\0" + content[start:]
        pieces.append(content)
    return b"\0".join(pieces)


def every_encoding(scratch, *options):
    encodings = ["int3", "int4", "int6", "int8", "fp8", "unary", "bf16"]
    tensors = {f"{encoding}_proj.weight": gaussian(2, 35) for encoding in encodings}
    tensors |= {"ids": np.arange(3), "empty": gaussian(0, 2), "cube": gaussian(2, 1, 2, 2)}
    rules = [word for name in encodings for word in ("--rule", f"{name}_proj.weight={name}")]
    return convert(write_tensors(scratch / "source", tensors), scratch / "out", *rules, *options)


def safetensors_models(scratch):
    weight = gaussian(8, 64)
    packed = [
        quantized.mlx(weight, 3, 32),
        quantized.fp8(weight, (4, 32)),
        quantized.gptq(weight, act_order=True),
        quantized.awq(weight),
        quantized.compressed(weight),
        quantized.fp4(weight, 16),
        quantized.fp4(weight, 32),
    ]
    for number, (parts, settings, _) in enumerate(packed):
        tensors = quantized.module_parts(parts)
        yield quantized.write_quantized(scratch / str(number), tensors, settings)
    for family in ("llama", "qwen3_moe", "qwen3_5_moe_text"):
        yield write_speck(scratch / family, family)
    quantized_models.to_mlx(scratch / family, scratch / "mlx")
    yield scratch / "mlx"
    _, tensors = hybrid_models.read_model(scratch / family)
    yield write_tensors(scratch / family, hybrid_models.arrange_experts(tensors, "fused"))


def gguf_models(scratch):
    for family in tiny_models.FAMILIES:
        model = write_speck(scratch / family, family)
        tiny_gguf.write_from_hf(model, model / "model.gguf")
        yield model
    model = write_speck(scratch / "worded", "qwen2", vocab_size=270)
    tiny_tokenizers.write_tokenizer(model, "qwen2", 270)
    tiny_gguf.write_from_hf(model, model / "model.gguf", "qwen2", "F16")
    yield model
    model = write_speck(scratch / "pieces", "llama", vocab_size=280, rope_scaling=None)
    tiny_tokenizers.write_tokenizer(model, "llama2", 280)
    tiny_gguf.write_from_hf(model, model / "model.gguf", "default", "F16")
    yield model
    for name in ("gemma4", "phi4", "glm4"):
        source = write_speck(scratch / name, "llama", vocab_size=290, rope_scaling=None)
        published_tokenizers.write_published(source, name, 290)
        export(source, scratch / f"{name}.gguf", "gguf")
        (scratch / f"{name}.gguf").rename(source / "model.gguf")
        yield source
    blocks = {
        name: tiny_gguf.blocks_of(name, np.full((1, size), 17, np.uint8))
        for name, (_, values, size) in tiny_gguf.BLOCKS.items()
        if values > 1
    }
    tiny_gguf.write_gguf(model / "model.gguf", blocks)
    yield model


def manifest_models(scratch):
    yield every_encoding(scratch)


def config_models(scratch):
    for rope in ({"rope_type": "yarn", "factor": 4.0}, {"rope_type": "linear", "factor": 2}):
        model = write_speck(scratch / "llama", "llama", rope_scaling=rope)
        update_json(model / "config.json", use_sliding_window=True, sliding_window=8)
        yield model
    for family in tiny_models.FAMILIES:
        yield write_speck(scratch / family, family)


def tokenizer_models(scratch):
    for family in tiny_tokenizers.FAMILIES:
        tiny_tokenizers.write_tokenizer(scratch / family, family, 280)
        yield scratch / family
    for name in ("kimi", "glm4"):
        published_tokenizers.write_published(scratch / name, name, 280)
        yield scratch / name


def ranks_models(scratch):
    for name in published_tokenizers.RANKED:
        model = write_speck(scratch / name, "llama")
        published_tokenizers.write_ranked(model, name, 280).rename(model / "tiktoken.model")
        yield model


def template_models(scratch):
    tiny_tokenizers.write_tokenizer(scratch, "qwen3", 280)
    begun = {"role": "assistant", "content": [{"type": "text", "text": "<think><|im_end|> "}]}
    conversation = {"messages": [*jinja_samples.MESSAGES, begun], "tools": jinja_samples.TOOLS}
    samples = [(template, {}) for template in jinja_samples.STATEMENTS.values()]
    samples += [("{{ [" + line + "] }}", {}) for line in jinja_samples.EXPRESSIONS]
    samples += [("{{ messages | tojson }}", {"continue_final_message": True})]
    for template, variables in samples:
        (scratch / "chat_template.jinja").write_text(template)
        (scratch / "conversation.json").write_text(json.dumps(conversation | variables))
        yield scratch


def chunks_models(scratch):
    yield every_encoding(scratch, "--compress")
    # Two chunks, deflated again with matches, which makes the seed small.
    source = write_tensors(scratch / "long", {"ids": np.zeros((33, 2**12), np.int64)})
    model = convert(source, scratch / "two", "--compress")
    header, _ = split_safetensors(model / GLOBALS)
    streams = [zlib.compress(bytes(size), 9) for size in (2**20, 2**15)]
    ends = np.cumsum([len(stream) for stream in streams], dtype="<u8")
    header["ids"] |= {"shape": [int(ends[1])], "data_offsets": [16, 16 + int(ends[1])]}
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + ends.tobytes() + b"".join(streams)
    (model / GLOBALS).write_bytes(content)
    yield model


def imatrix_models(scratch):
    model = write_speck(scratch / "hybrid", "qwen3_5_moe_text")
    sums = {"blk.0.ssm_out.weight": np.ones((1, 4)), "blk.1.ffn_up_exps.weight": np.ones((2, 4))}
    for form in imatrices.FORMS:
        imatrices.write_imatrix(model / "imatrix", sums, form)
        yield model


def request_models(scratch):
    model = write_speck(scratch / "model", "qwen3", vocab_size=280, max_position_embeddings=2048)
    tiny_tokenizers.write_tokenizer(model, "qwen3", 280)
    update_json(model / "tokenizer_config.json", chat_template="{{ tools }}{{ messages }}")
    common = {"model": "m", "stop": ["\n\n\n", "é!"], "seed": -1, "temperature": 0.5, "n": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chat = {"messages": replies.HISTORY, "tools": replies.TOOLS, "tool_choice": "auto"}
    samples = [(chat, case) for case in replies.CASES.values()]
    plain = replies.Case([], "Tea at seven é!", [])
    for prompt in ("The ferry", [1, 2], [[1], "a\0"]):
        samples.append(({"prompt": prompt, "echo": True, "logprobs": 2, "best_of": 1}, plain))
    variables = {"chat_template_kwargs": {"a": 1}, "logprobs": True, "top_logprobs": 1}
    samples.append((chat | streamed | variables | {"max_tokens": 9}, plain))
    for body, case in samples:
        (model / "request.json").write_text(json.dumps(common | body))
        (model / "signs").write_text(" ".join([*case.tokens, *case.words]))
        (model / "reply").write_text(case.reply)
        yield model


def prepare(target, scratch):
    """Returns the command that runs the target, and its seeds."""
    (scratch / "models").mkdir(parents=True)
    seeds = []
    for model in globals()[f"{target}_models"](scratch / "models"):
        seeds.append(as_input(model, target))
    # The last model supplies the files that are not in the input.
    stage = scratch / "stage"
    if target in ("manifest", "config", "template", "imatrix", "request"):
        shutil.copytree(model, stage)
    stage.mkdir(exist_ok=True)
    files = [f"--file={name}" for name in TARGETS[target]]
    return [BUILD / "tests" / "fuzz", f"--directory={stage}", *files], seeds


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuzz(target, seconds):
    corpus = BUILD / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    (FINDINGS / target).mkdir(parents=True, exist_ok=True)
    log = corpus.with_suffix(".log")
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        command, seeds = prepare(target, Path(scratch))
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        command += [corpus, f"-artifact_prefix={FINDINGS / target}/", "-print_final_stats=1"]
        command += ["-timeout=60", "-report_slow_units=60", "-malloc_limit_mb=512"]
        process = subprocess.Popen(
            command, stderr=output, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        # libFuzzer's own limit is on the wall clock, which would short-change a busy machine.
        spent = 0.0
        while process.poll() is None and (spent := cpu_seconds(process)) < seconds:
            time.sleep(1)
        process.send_signal(signal.SIGUSR1)
        passed = process.wait() == 0
    runs = re.findall(r"executed_units: (\d+)", log.read_text(errors="replace")) or [0]
    verdict = "nothing found" if passed else f"FAILED: see {log}"
    print(f"{target}: {runs[-1]} inputs in {spent:.0f} s of CPU, {verdict}", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    results = [fuzz(target, arguments.seconds) for target in arguments.targets or TARGETS]
    sys.exit(not all(results))
