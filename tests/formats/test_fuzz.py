"""Each fuzz target runs its seeds, seeded mutations of them, and what the fuzzer once found."""

import random
import re

import pytest
from fuzz.campaign import FINDINGS, TARGETS, prepare
from programs import execute

NUMBERS = [0, 1, 3, 64, 2**20, 2**31, 2**32, 2**53, -1, 0.5, "null", "[]", '""']


def mutated(seed, generator):
    at = generator.randrange(len(seed))
    number = re.compile(rb"(?<=[\[ :,])\d+").search(seed, at)
    if number and generator.random() < 0.6:
        return (
            seed[: number.start()] + str(generator.choice(NUMBERS)).encode() + seed[number.end() :]
        )
    if generator.random() < 0.1:
        return seed[:at]
    return seed[:at] + bytes([generator.choice([0, 1, 255, seed[at] ^ 1])]) + seed[at + 1 :]


@pytest.mark.parametrize("target", TARGETS)
def test_target(tmp_path, target):
    command, seeds = prepare(target, tmp_path)
    generator = random.Random(0)
    inputs = seeds + [mutated(generator.choice(seeds), generator) for _ in range(150)]
    for number, content in enumerate(inputs):
        (tmp_path / f"input-{number}").write_bytes(content)
    paths = [*tmp_path.glob("input-*"), *FINDINGS.glob(f"{target}/*")]
    result = execute([*command, *paths], env={"OMP_NUM_THREADS": "1"})
    assert len(result.stderr.splitlines()) == len(paths)
