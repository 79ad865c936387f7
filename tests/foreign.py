"""Small models of families that only transformers runs, and transformers' own view of them."""

import torch
import transformers
from checkpoints import convert, export
from programs import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fixtures.architectures import write_small

TEXT = ROOT / "fixtures/demo.txt"
WORDS = TEXT.read_text().split()
SPECIALS = ["<pad>", "</s>", "<s>", "<unk>"]
SENTINELS = ["<extra_id_0>", "<extra_id_1>"]


def write_words(directory, template="$A", added=()):
    """A tokenizer of a kind that the library cannot read, with a token for each word."""
    known = [*SPECIALS, *added, *list(dict.fromkeys(WORDS))[:280]]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(known)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    around = [("</s>", 1), ("<s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=around)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    wrapped.save_pretrained(directory)
    return directory


def write_foreign(directory, architecture, *tokenizer):
    write_small(architecture, directory)
    return write_words(directory, *tokenizer)


def write_bert(directory, kind=transformers.BertModel):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=320, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    kind(config).save_pretrained(directory)
    return write_words(directory, "<s> $A </s>")


def quantized(source):
    """Its conversion, and that as floats which transformers loads."""
    model = convert(source, source.with_name("model"), "--preset", "int4")
    export(model, source.with_name("floats"), "hf", "--dtype", "f32")
    return model, source.with_name("floats")


def load(kind, directory):
    return kind.from_pretrained(directory, dtype=torch.float32, experts_implementation="eager")


def ids_of(directory, words):
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    return tokenizer.encode(" ".join(words), add_special_tokens=False).ids


def mean_kl(source_logits, model_logits):
    p, q = (each.detach().double().log_softmax(-1) for each in (source_logits, model_logits))
    each = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none")
    return each.sum(-1).mean().item()
