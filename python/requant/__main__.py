"""`python -m requant`: what the tools cannot do, since they use neither the network nor torch."""

import argparse
import json
import signal
import sys
from typing import Any

from requant import CheckFailed, Error, UsageError, fetch, imatrix, verify
from requant._errors import printable
from requant._summary import summary


def _add_fetch(command: argparse.ArgumentParser) -> None:
    command.add_argument("name", help="as in org/name")
    command.add_argument("--revision", help="a branch, a tag or a commit")
    command.add_argument("--file", help="one of several GGUF files")


def _fetch(**options: Any) -> None:
    print(fetch(**options))


def _add_text_options(command: argparse.ArgumentParser, needs_text: bool) -> None:
    add = command.add_argument
    add("--text", action="append", required=needs_text, metavar="FILE", help="plain, or JSONL")
    add("--max-tokens", type=int, metavar="N", help="take only each text's first N tokens")
    add("--context", type=int, metavar="N", help="cut each text into windows of N tokens")
    add("--threads", type=int, metavar="N", help="use at most N threads")
    add("--json", action="store_true", dest="as_json", help="print the result as JSON")


def _add_verify(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("--source", metavar="SRC", help="compare with this checkpoint")
    add("--lora", action="append", metavar="ADAPTER", help="merge this PEFT adapter into SRC")
    _add_text_options(command, needs_text=False)
    add("--skip", metavar="N", help="do not score the first N positions of each window")
    add("--spread", action="store_true", help="take --max-tokens from all over each text")
    add("--all-turns", action="store_true", help="score more than the assistant's turns")
    add("--device", help="transformers, or one of requant-verify's")
    add("--no-ranking", action="store_true", help="do not rank the tensors")
    add("--kernels", action="store_true", help="check the device's kernels")
    add("--min-sqnr", metavar="DB", help="fail if a tensor's signal-to-noise ratio is lower")
    add("--max-kl", metavar="X", help="fail if the mean KL divergence on a text is higher")
    add("--min-cosine", metavar="X", help="fail if an encoder's mean cosine on a text is lower")
    add("--report", metavar="X.html", help="write the findings as a page")
    add("--model-card", metavar="X.md", help="write a GGUF's card for the Hub")
    add("--force", action="store_true", help="let the model card replace a file")


def _verify(models: list[str], as_json: bool, **options: Any) -> None:
    def show(result: dict[str, Any]) -> None:
        lines = [json.dumps(result)] if as_json else map(printable, summary(result, models))
        print(*lines, sep="\n")

    try:
        show(verify(*models, **options))
    except CheckFailed as failure:
        show(failure.result)
        raise


def _add_imatrix(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="SRC")
    command.add_argument("destination", metavar="FILE")
    _add_text_options(command, needs_text=True)
    command.add_argument("--force", action="store_true", help="replace FILE")


def _imatrix(as_json: bool, **options: Any) -> None:
    result = imatrix(**options)
    line = f"{result['path']}: {len(result['tensors'])} tensors, from {result['tokens']} tokens"
    print(json.dumps(result) if as_json else printable(line))


COMMANDS: dict[str, tuple[Any, Any, str]] = {
    "fetch": (
        _add_fetch,
        _fetch,
        "download what requant needs of a model into the Hugging Face cache",
    ),
    "verify": (_add_verify, _verify, "as requant-verify, for any model that transformers loads"),
    "imatrix": (_add_imatrix, _imatrix, "write an importance matrix for requant-convert --imatrix"),
}

# Each command's example: its purpose and its arguments.
EXAMPLES = {
    "fetch": (
        "Download a model, so that the tools find it by its name.",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "verify": (
        "Measure what quantizing has cost, even for a model that only transformers runs.",
        "small --source my-model --text sample.txt",
    ),
    "imatrix": (
        "Write an importance matrix for such a model.",
        "my-model imatrix.gguf --text calibration.txt",
    ),
}


class _Parser(argparse.ArgumentParser):
    """Its help starts with examples, as the tools' does."""

    def format_help(self) -> str:
        names = [name for name in EXAMPLES if self.prog.endswith(name)] or list(EXAMPLES)
        example = "  # {1}\n  python -m requant {0} {2}\n\n"
        examples = "".join(example.format(name, *EXAMPLES[name]) for name in names)
        return f"Examples:\n{examples}{super().format_help()}"


def main() -> int:
    parser = _Parser(prog="python -m requant", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    for name, (add_arguments, _, purpose) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=purpose, allow_abbrev=False))
    arguments = vars(parser.parse_args())
    _, run, _ = COMMANDS[arguments.pop("command")]
    try:
        run(**arguments)
    except Error as error:
        print(error, file=sys.stderr)
        return 1 if isinstance(error, CheckFailed) else 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
