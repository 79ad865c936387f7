"""The samples in the README and the manual.

Blocks of `sh` and `python` run in the order of their page, and one of `c` is saved as main.c. A
`console` block needs what a test lacks, such as root or a GPU. Any other is a synopsis or output.
"""

import itertools
import re

from programs import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
# How a shell runs the blocks of each language.
IN_A_SHELL = {
    "sh": "{}",
    "python": "python - <<'END OF SAMPLE'\n{}END OF SAMPLE\n",
    "c": "cat > main.c <<'END OF SAMPLE'\n{}END OF SAMPLE\n",
}
NOT_RUN = {"", "text", "json", "console"}


def samples(page, section=None):
    """The language and the text of each fenced block, in the page or under one of its headings."""
    text = (ROOT / page).read_text()
    if section:
        (text,) = [part for part in text.split("\n## ") if part.startswith(f"{section}\n")]
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S)


def sample_with(page, words):
    (text,) = [text for _, text in samples(page) if words in text]
    return text


def script(page, section=None):
    """The samples as one shell script. Python blocks with no other between them are one program."""
    blocks = [block for block in samples(page, section) if block[0] in IN_A_SHELL]
    return "".join(
        IN_A_SHELL[language].format("".join(text for _, text in run))
        for language, run in itertools.groupby(blocks, key=lambda block: block[0])
    )
