"""requant.verify through transformers, held to the C tool and to whole models in transformers."""

import json
import shutil
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
from checkpoints import convert, update_json
from foreign import (
    SENTINELS,
    TEXT,
    WORDS,
    ids_of,
    load,
    mean_kl,
    quantized,
    write_bert,
    write_foreign,
    write_words,
)
from package import python, requant
from programs import tool, tool_json
from requant.__main__ import main
from requant._hf_view import HfView
from requant._transformers import deferred
from safetensors.numpy import load_file, save_file

from fixtures.published_tokenizers import RANKED, write_ranked
from fixtures.tiny_models import write_json, write_model

pytestmark = pytest.mark.slow

SHORT = {"text": TEXT, "max_tokens": 64, "context": 32, "threads": 1}


@pytest.fixture(scope="module")
def phimoe(tmp_path_factory):
    source = write_foreign(tmp_path_factory.mktemp("phimoe") / "source", "phimoe")
    return source, *quantized(source)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    source = write_bert(tmp_path_factory.mktemp("bert") / "source")
    return source, *quantized(source)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def failures_of(*arguments, **options):
    with pytest.raises(requant.CheckFailed) as raised:
        requant.verify(*arguments, **options)
    return {each["check"]: each for each in raised.value.result["failures"]}


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "model"), ("llama", "model.gguf"), ("gpt2", "model")]
)
def test_it_finds_what_the_c_tool_does(tmp_path, monkeypatch, family, name):
    monkeypatch.setattr(deferred, "BAND_VALUES", 20000)  # so that the head takes several bands
    source = tmp_path / "source"
    sizes = {"hidden_size": 192, "intermediate_size": 224} if name == "model.gguf" else {}
    write_model(source, family, tokenizer=True, **sizes)
    model = convert(source, tmp_path / name, "--preset", "Q4_0" if sizes else "int4")
    records = [{"text": " ".join(WORDS[:9])}, {"text": " ".join(WORDS[9:30])}]
    if family == "llama":
        records.append({"messages": [{"role": "user", "content": "When does it leave?"}]})
        turns = [("user", "When?"), ("assistant", "At seven."), ("user", "So soon?")]
        records.insert(1, {"messages": [{"role": role, "content": text} for role, text in turns]})
    texts = [TEXT, write_records(tmp_path / "records.jsonl", records)]
    options = {"source": source, "text": texts, "max_tokens": 150, "context": 40, "skip": 3}

    ours = requant.verify(model, device="transformers", threads=1, **options)
    theirs = requant.verify(model, device="reference", no_ranking=True, **options)
    assert (ours["device"], ours["verdict"]) == ("transformers", theirs["verdict"])
    assert ours.keys() == theirs.keys()
    for found, wanted in zip(ours["texts"], theirs["texts"], strict=True):
        assert found.keys() == wanted.keys()
        assert wanted["kl_mean"] > 1e-4
        for key in "tokens", "text_tokens", "kl_mean", "kl_p99", "top1_agreement", "perplexity":
            assert found[key] == pytest.approx(wanted[key], rel=1e-3), key
        drifts = [[layer["drift"] for layer in each["layers"]] for each in (found, wanted)]
        assert drifts[0] == pytest.approx(drifts[1], rel=1e-3)
        assert found["worst_positions"][0]["index"] == wanted["worst_positions"][0]["index"]


@pytest.mark.parametrize("architecture", ["phimoe", "llama4_text", "mamba2", "rwkv"])
def test_a_family_that_the_library_cannot_run_gets_its_kl(tmp_path, architecture):
    """Among them are experts that are stacked on loading, and weights that a run rescales."""
    source = write_foreign(tmp_path / "source", architecture)
    if architecture == "rwkv":
        update_json(source / "config.json", rescale_every=1)
    model, floats = quantized(source)
    windows = torch.tensor(ids_of(source, WORDS[:64])).view(2, 32)
    whole = [load(transformers.AutoModelForCausalLM, each) for each in (source, floats)]
    wanted = mean_kl(*(each(windows, use_cache=False).logits[:, :-1] for each in whole))

    found = requant.verify(model, source=source, **SHORT)["model"]
    assert (found["device"], found["tokens"]) == ("transformers", 62)
    assert wanted > 0
    assert found["kl_mean"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("task", ["gaps", "continuation", "target"])
def test_an_encoder_decoder_gets_its_kl(tmp_path, task):
    source = write_foreign(tmp_path / "source", "t5", "$A </s>", SENTINELS * (task == "gaps"))
    update_json(source / "config.json", decoder_start_token_id=0)
    model, floats = quantized(source)
    ids, record = ids_of(source, WORDS[:44]), {"text": " ".join(WORDS[:44])}
    read, written = {
        "gaps": ([*ids[:17], 4, *ids[20:37], 5, *ids[40:]], [4, *ids[17:20], 5, *ids[37:40]]),
        "continuation": (ids[:22], ids[22:]),
        "target": (ids, [*ids[5:12], 1]),
    }[task]
    if task == "target":
        record["target"] = " ".join(WORDS[5:12])
    inputs = {"input_ids": torch.tensor([[*read, 1]]), "labels": torch.tensor([written])}
    whole = [load(transformers.AutoModelForSeq2SeqLM, each)(**inputs) for each in (source, floats)]

    text = write_records(tmp_path / "text.jsonl", [record])
    found = requant.verify(model, source=source, text=text, threads=1)["model"]
    assert found["tokens"] == len(written)
    assert found["kl_mean"] == pytest.approx(mean_kl(whole[0].logits, whole[1].logits), rel=1e-3)
    assert found["perplexity"] == pytest.approx(whole[1].loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "weightedmean", "lasttoken"])
def test_embeddings_agree_as_in_sentence_transformers(bert, tmp_path, mode):
    from sentence_transformers import SentenceTransformer

    source, floats = (shutil.copytree(bert[i], tmp_path / bert[i].name) for i in (0, 2))
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    for each in source, floats:
        write_json(each / "modules.json", modules)
        (each / "1_Pooling").mkdir()
        write_json(
            each / "1_Pooling/config.json", {"embedding_dimension": 64, "pooling_mode": mode}
        )
    sentences = [" ".join(WORDS[start:end]) for start, end in [(0, 7), (7, 30), (30, 37)]]
    whole = [SentenceTransformer(str(each), device="cpu") for each in (source, floats)]
    cosine = torch.nn.functional.cosine_similarity
    pooled = cosine(*(each.encode(sentences, convert_to_tensor=True) for each in whole))
    states = cosine(
        *(torch.cat(each.encode(sentences, output_value="token_embeddings")) for each in whole)
    )

    text = write_records(tmp_path / "text.jsonl", [{"text": each} for each in sentences])
    found = requant.verify(floats, source=source, text=text, threads=1)["model"]
    assert (found["embeddings"], found["tokens"]) == (3, len(states))
    for key, wanted in ("embedding", pooled), ("token", states):
        for figure, value in ("mean", wanted.mean()), ("worst", wanted.min()):
            assert 1 - found[f"{key}_cosine_{figure}"] == pytest.approx(1 - value.item(), rel=1e-2)


def test_a_family_that_runs_is_an_encoder_without_its_head(source):
    load(transformers.LlamaModel, source).save_pretrained(source)
    found = requant.verify(quantized(source)[0], source=source, **SHORT)["model"]
    assert found["device"] == "transformers"
    assert 0.5 < found["embedding_cosine_mean"] < 1


def test_a_model_that_takes_no_text_is_refused(bert, tmp_path):
    source = shutil.copytree(bert[0], tmp_path / "source")
    update_json(source / "config.json", model_type="vit", architectures=["ViTModel"])
    with pytest.raises(requant.InputError, match="ViTModel takes pixel_values, and no text"):
        requant.verify(source, source=source, **SHORT)


def test_each_kind_of_model_has_its_gate(phimoe, bert):
    source, model, _ = phimoe
    kl = requant.verify(model, source=source, **SHORT)["model"]["kl_mean"]
    assert requant.verify(model, source=source, max_kl=kl * 1.01, **SHORT)["ok"]
    assert failures_of(model, source=source, max_kl=kl * 0.99, **SHORT)["max-kl"]["value"] == kl
    failure = failures_of(model, source=source, min_cosine=0, **SHORT)["min-cosine"]
    assert "--max-kl" in failure["message"]

    source, model, _ = bert
    found = requant.verify(model, source=source, **SHORT)["model"]
    lower = min(found["token_cosine_mean"], found["embedding_cosine_mean"])
    assert requant.verify(model, source=source, min_cosine=lower - 1e-6, **SHORT)["ok"]
    failure = failures_of(model, source=source, min_cosine=lower + 1e-6, **SHORT)["min-cosine"]
    assert failure["value"] == lower
    assert (
        "--min-cosine" in failures_of(model, source=source, max_kl=9, **SHORT)["max-kl"]["message"]
    )


@pytest.mark.parametrize("kind", ["phimoe", "bert"])
def test_several_models_each_get_their_own_figures(request, kind):
    source, model, _ = request.getfixturevalue(kind)
    lossy, exact = requant.verify(model, source, source=source, **SHORT)["models"]
    assert lossy["model"] == requant.verify(model, source=source, **SHORT)["model"]
    assert exact["verdict"] == "predicts exactly as its source does"


def test_less_than_a_layer_is_held(phimoe, monkeypatch):
    source, model, _ = phimoe
    held, peaks, read = {}, [], HfView.rows

    def counting(*arguments):
        values = read(*arguments)
        held[id(values)] = values.nbytes
        weakref.finalize(values, held.pop, id(values))
        peaks.append(sum(held.values()))
        return values

    monkeypatch.setattr(HfView, "rows", counting)
    requant.verify(model, source=source, **SHORT)
    tensors = load_file(source / "model.safetensors")
    assert (
        0 < max(peaks) < sum(each.nbytes for name, each in tensors.items() if ".layers.0." in name)
    )


def test_what_was_not_run_is_listed(phimoe, tmp_path):
    source, _, floats = phimoe
    model = shutil.copytree(floats, tmp_path / "rounding")
    eight_bits = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "kv_cache_scheme": eight_bits,
    }
    settings["config_groups"] = {"all": {"targets": ["Linear"], "input_activations": eight_bits}}
    update_json(model / "config.json", quantization_config=settings)
    gaps = requant.verify(model, source=source, **SHORT)["not_measured"]
    for subject in "activations", "the KV cache":
        assert gaps.count(f"the rounding of {subject} that quantization_config asks for") == 1

    classifier = write_bert(tmp_path / "classifier", transformers.BertForSequenceClassification)
    gaps = requant.verify(classifier, source=classifier, **SHORT)["not_measured"]
    assert "the effect of classifier.weight, which the text did not reach" in gaps


def test_a_missing_weight_is_never_made_up(bert, tmp_path):
    source = shutil.copytree(bert[0], tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    del tensors["pooler.dense.weight"]  # on which no output depends
    save_file(tensors, source / "model.safetensors")
    assert requant.verify(source, source=source, **SHORT)["ok"]

    del tensors[name := "encoder.layer.1.output.dense.weight"]
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(requant.InputError, match=f"{source}: it lacks {name}"):
        requant.verify(source, source=source, **SHORT)
    assert name in failures_of(source, source=bert[0], **SHORT)["architecture"]["message"]


def test_outputs_that_are_not_finite_fail(bert, tmp_path):
    model = shutil.copytree(bert[0], tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["encoder.layer.0.output.dense.weight"][:] = np.finfo(np.float32).max
    save_file(tensors, model / "model.safetensors")
    failures = failures_of(model, source=bert[0], min_cosine=-1, **SHORT)
    assert failures.keys() == {"finite", "min-cosine"}


def test_a_models_own_code_never_runs(bert, tmp_path):
    source = shutil.copytree(bert[0], tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    update_json(source / "config.json", auto_map=classes)
    update_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert requant.verify(source, source=source, **SHORT)["ok"]
    update_json(source / "config.json", model_type="unheard_of")
    with pytest.raises(requant.InputError, match="has no unheard_of; a model's own code is never"):
        requant.verify(source, source=source, **SHORT)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b"", "fewer than two tokens"),
        ("latin.txt", b"caf\xe9 au lait", "not UTF-8"),
        ("broken.jsonl", b'{"text": "The"}\n{"text"\n', "line 2: it is not JSON"),
        ("chat.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "line 1: .*template"),
        ("list.json", b'[{"text": "The"}]', "records must be JSONL"),
    ],
)
def test_a_bad_text_is_named(phimoe, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(requant.InputError, match=f"{name}: .*{cause}"):
        requant.verify(phimoe[1], source=phimoe[0], text=tmp_path / name)


def test_a_model_that_cannot_take_the_text_is_named(bert, tmp_path):
    source = shutil.copytree(bert[0], tmp_path / "source")
    with pytest.raises(requant.UsageError, match="513 is above its limit of 512"):
        requant.verify(source, source=source, text=TEXT, context=513)
    write_words(source, added=[f"unused{i}" for i in range(320)])
    with pytest.raises(requant.InputError, match=r"word_embeddings\.weight has 320 rows"):
        requant.verify(source, source=source, **SHORT)
    for each in source.glob("tokenizer*"):
        each.unlink()
    with pytest.raises(requant.InputError, match=f"{source}: a text needs a tokenizer"):
        requant.verify(source, source=source, **SHORT)


@pytest.mark.parametrize("name", RANKED)
def test_a_rank_file_is_not_split_by_a_guess(tmp_path, name):
    write_model(tmp_path, "llama")
    ranks = write_ranked(tmp_path, name)
    with pytest.raises(requant.InputError, match=f"{ranks.name} is a rank file"):
        requant.verify(tmp_path, source=tmp_path, device="transformers", **SHORT)


def test_an_exception_in_progress_stops_the_run(bert, tmp_path):
    def stop(stage, done, total):
        if stage == "running":
            raise KeyboardInterrupt

    threads, page = torch.get_num_threads(), tmp_path / "report.html"
    with pytest.raises(KeyboardInterrupt):
        requant.verify(bert[1], source=bert[0], progress=stop, report=page, **SHORT)
    assert (list(tmp_path.iterdir()), torch.get_num_threads()) == ([], threads)


def test_the_command_line_prints_the_figures_and_exits_as_the_tool(bert, monkeypatch, capsys):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["requant", "verify", *map(str, words)])
        return main(), capsys.readouterr().out

    words = [bert[1], "--source", bert[0], "--text", TEXT, "--max-tokens", 64, "--threads", 1]
    code, printed = command(*words, "--json")
    assert code == 0
    cosine = json.loads(printed)["model"]["embedding_cosine_mean"]
    code, printed = command(*words, "--min-cosine", 1)
    assert code == 1
    assert f"cosine {cosine:.6f}" in printed
    assert printed.startswith("FAILED min-cosine") and printed.endswith("verdict: failed\n")
    assert command(*words, "--skip", 1)[0] == 2
    assert json.loads(command(bert[1], "--json")[1]) == tool_json("verify", bert[1])


def test_torch_is_needed_only_for_this_route(pristine, bert):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import requant
        text, *paths = sys.argv[1:]
        print(requant.verify(paths[0], source=paths[1], text=text, max_tokens=8)["device"])
        try:
            requant.verify(paths[2], source=paths[2], text=text)
        except requant.InputError as error:
            print(error)
    """
    printed = python(code, TEXT, pristine / "converted", pristine / "source", bert[0]).stdout
    assert printed.startswith(f"reference\n{bert[0]}: ")
    assert "pip install 'requant[torch]'" in printed


def test_the_c_tools_name_this_route(bert, tmp_path):
    source, model, _ = bert
    refusal = tool("verify", model, "--source", source, "--text", TEXT, code=3).stderr
    assert "python -m requant verify MODEL --source SRC --text FILE" in refusal
    refusal = tool("convert", source, tmp_path / "out", "--calibrate", TEXT, code=3).stderr
    assert "python -m requant imatrix SRC FILE --text TEXT" in refusal
