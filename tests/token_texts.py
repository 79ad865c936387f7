"""Texts that tell tokenizers apart, and the ids that we give them."""

import json
import random
import tempfile

from programs import driver

from fixtures.tiny_tokenizers import CORPUS

TEXTS = {
    "empty": "",
    "corpus": CORPUS,
    "English": "It's 1,234.56 km. THEY'LL say we'Ve won, and the dogs' bowls aren't full!",
    "CJK": "今天的天气很好，２０２４年。フェリーは七時に出ます\u3000배는 떠납니다 𠮷野家",
    "emoji": "🙂🙂 👍🏽👨\u200d👩\u200d👧 🇯🇵 ❤\ufe0f1\ufe0f\u20e3",
    "code": 'def f(x):\r\n\treturn {"a": x[0]**2}  # ok\n\n\n    if (p->n != 0x1F) { i++; }\n',
    "white space": "  a   b \n \n\n\t\tc\x0b\x0c\x85\xa0\u2003\u2028 \u180e \x1c d \r\n   ",
    "controls": "a\0b\x01\x7f\xad\ufeff\ufffd\U0010ffff",
    "marks": "cafe\u0301 \u212b a\u0301\u0323 \u0958 \u1100\u1161\u11a8 \u0390\u0390",
    "a vowel after a Hangul syllable": "\uac00\u11a7 \u1100\u1161\u11a7\u11a7\u11a8",
    "space marks": "▁ a▁▁b <0x41> ▁",
    "long runs": "a" * 5000 + " " * 5000 + "1" * 500 + "\n" * 500 + "e" + "\u0301\u0323" * 500,
}


def mixtures(pieces, count):
    generator = random.Random(1)
    return ["".join(generator.choices(pieces, k=generator.randrange(20))) for _ in range(count)]


MIXED = mixtures(sorted(set("".join(TEXTS.values()))) + [" "] * 30, 300)


def our_ids(directory, texts, mode="encode-plain"):
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(text.encode() + b"\xff" for text in texts))
        file.flush()
        lines = driver("tokenize", mode, directory, file.name).stdout.splitlines()
    return [json.loads(line) for line in lines]
