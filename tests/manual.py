"""The samples in the README and the manual."""

import re

from programs import ROOT


def samples(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)


def sample_with(page, words):
    (text,) = [text for _, text in samples(page) if words in text]
    return text
