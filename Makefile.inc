# Settings of the Makefile. Change them here, or for one command: make test JOBS=4

BUILD = build
SANITIZED_BUILD = build-asan
FUZZ_BUILD = build-fuzz
JOBS = $(shell nproc)
# ON makes compiler warnings errors.
WERROR = OFF
# Where CMake looks for libraries that are not the system's, such as a conda environment.
PREFIX =
# More options for CMake, such as -DREQUANT_CUDA=OFF.
CMAKE_FLAGS =

# Python 3.11 or later, for the tests, lint and the benchmark. The demo's download also takes 3.10.
PYTHON = python3
VENV = .venv
# More options for pytest, such as -k rope.
PYTEST_FLAGS =

CLANG_FORMAT = clang-format
CLANG_TIDY = clang-tidy

DEMO_MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
# Fetched one by one, which also works through a mirror that cannot list a commit's files.
DEMO_FILES = config.json generation_config.json tokenizer.json tokenizer_config.json \
	model.safetensors
DEMO_PRESET = int8
DEMO_QUESTION = What is the capital of France, and what is it known for?

# More options for the benchmark.
BENCH_FLAGS =
# Targets and time for the fuzzer, such as gguf --seconds 60.
FUZZ_FLAGS =
# More options for `uv pip compile`, such as --upgrade.
LOCK_FLAGS =
