"""The prototypes from which the trellis code was chosen. It needs AVX-512 with VNNI, and nvcc."""

import re
import tempfile
from pathlib import Path

from bench.harness import execute, print_table

ROOT = Path(__file__).parent.parent
CODES = ["multiplied", "multiplied, in pairs", "two tables", "a plain 4-bit grid"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))]
INCLUDES = [f"-I{ROOT}", f"-I{ROOT / 'include'}"]


def _on_cpu(work: Path, flags: list[str], *words: str) -> list[list[float]]:
    source, program = ROOT / "bench/prototypes/codes.c", work / "codes"
    execute("cc", "-O3", "-fopenmp-simd", *flags, *INCLUDES, source, "-lm", "-o", program)
    return [[*map(float, line.split())] for line in execute(program, *words).output.splitlines()]


def _sass_a_weight(work: Path) -> list[float]:
    packages = execute("pkg-config", "--cflags-only-I", "libcjson").output.split()
    words = ["-cubin", "-arch=sm_90", "-Drestrict=__restrict", *INCLUDES, *packages]
    execute("nvcc", *words, ROOT / "bench/prototypes/codes.cu", "-o", work / "codes.cubin")
    counts = {}
    for kernel in execute("cuobjdump", "-sass", work / "codes.cubin").output.split("Function")[1:]:
        code, size = re.findall(r"code(\d)ELi(\d+)E", kernel)[0]
        counts[int(code), int(size)] = len(re.findall(r"/\*[0-9a-f]{4}\*/ +(?!NOP)[@A-Z]", kernel))
    return [(counts[code, 32] - counts[code, 16]) / 128 for code in range(len(CODES))]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        columns = _on_cpu(work, AVX2), _on_cpu(work, AVX512, "search"), _sass_a_weight(work)
    lines = []
    for name, (narrow,), (wide, *search), sass in zip(CODES, *columns, strict=True):
        searched = [f"{search[0]:.2f}", f"{1e6 * search[1]:.1f}"] if search else ["", ""]
        lines.append([name, *searched, f"{narrow / 1e9:.0f}", f"{wide / 1e9:.0f}", f"{sass:.1f}"])
    header = ["", "dB", "µs to search", "AVX2", "AVX-512", "SASS"]
    print_table("For a weight at 4 bits; products in billions a second", header, lines)


if __name__ == "__main__":
    main()
