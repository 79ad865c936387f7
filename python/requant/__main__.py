"""`python -m requant fetch NAME`: the tools use no network, so this gets a model for them."""

import argparse
import sys

from requant import Error, UsageError, fetch
from requant._errors import printable


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m requant", allow_abbrev=False)
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "fetch",
        help="download what requant needs of a model into the Hugging Face cache",
        allow_abbrev=False,
    )
    command.add_argument("name", help="as in org/name")
    command.add_argument("--revision", help="a branch, a tag or a commit")
    command.add_argument("--file", help="one of several GGUF files")
    arguments = parser.parse_args()
    try:
        print(fetch(arguments.name, revision=arguments.revision, file=arguments.file))
    except Error as error:
        print(printable(str(error)), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
