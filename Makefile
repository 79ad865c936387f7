# Short commands around the CMake build. Their settings are in Makefile.inc.
#
#   make                build the tools into build/bin
#   make demo           fetch a small chat model, convert it, verify it and ask it a question
#   make test           run the tests, plain and under AddressSanitizer and UBSan
#   make lint           check structure, format, warnings and types
#   make pins           record anew the bytes, logits and errors that tests/pins holds still
#   make bench          time conversion and decoding
#   make stress         run in full the kills, failures, huge sources and server load that the tests sample
#   make fuzz           fuzz each parser under the sanitizers, ten minutes a target
#   make release-check  try the packages, the aarch64 build, and the README on a bare Debian
#   make gpu-check      compare the CUDA kernels with the reference
#   make gpu-kit        pack that check and the tools for a GPU machine that has no network
#   make lock           pin the Python packages anew, after a change in requirements/
#   make clean          remove the builds
#
# Those from demo to release-check first install what they need, and say so.

include Makefile.inc

.PHONY: all demo test test-builds lint pins bench stress fuzz release-check gpu-check gpu-kit lock clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory
# Packages arrive uncompiled, so Python must keep its bytecode, or each process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

INSTALL = PYTHON=$(PYTHON) requirements/install.sh $(VENV)
SOURCES = $(shell find * -path 'build*' -prune -o -path $(VENV) -prune -o \
	\( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print)
# Workers share the cores, so the idle threads of torch and NumPy must sleep.
NO_SPINNING = OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4
DEMO_SOURCE = $(BUILD)/demo/$(notdir $(DEMO_MODEL))
DEMO_OUTPUT = $(DEMO_SOURCE)-$(DEMO_PRESET)

# $(call build,DIRECTORY,CMAKE OPTIONS)
define build
cmake -S . -B $1 -DREQUANT_WERROR=$(WERROR) -DCMAKE_PREFIX_PATH="$(PREFIX)" $(CMAKE_FLAGS) $2
cmake --build $1 --parallel $(JOBS)
endef

# $(call run_tests,DIRECTORY,PYTEST OPTIONS)
# A worker takes whole files, so that their fixtures are made once.
define run_tests
ctest --test-dir $1 --parallel $(JOBS) --output-on-failure --no-tests=error
PATH="$$PATH:$(abspath $(VENV))/llama.cpp/bin:$(abspath $(VENV))/ollama/bin" REQUANT_BUILD=$1 $(NO_SPINNING) \
	$(VENV)/bin/pytest -q --numprocesses $(JOBS) --maxprocesses 4 \
	--dist loadfile --no-loadscope-reorder $2 $(PYTEST_FLAGS)
endef

all:
	$(call build,$(BUILD))

demo:
	@$(INSTALL) demo $(MAKE) all
	echo $(DEMO_FILES) | xargs -n 1 $(VENV)/bin/hf download --local-dir $(DEMO_SOURCE) $(DEMO_MODEL)
	$(BUILD)/bin/requant-convert $(DEMO_SOURCE) $(DEMO_OUTPUT) --preset $(DEMO_PRESET) --force
	$(BUILD)/bin/requant-verify $(DEMO_OUTPUT) --source $(DEMO_SOURCE) --kernels \
		--text fixtures/demo.txt --report $(DEMO_OUTPUT).html
	@echo "The report is in $(DEMO_OUTPUT).html"
	$(BUILD)/bin/requant-run $(DEMO_OUTPUT) --temperature 0 -n 100 -p "$(DEMO_QUESTION)"

test-builds:
	$(call build,$(BUILD),-DREQUANT_TESTS=ON)
	$(call build,$(SANITIZED_BUILD),-DREQUANT_TESTS=ON -DREQUANT_SANITIZE=ON)

test:
	@$(INSTALL) test $(MAKE) test-builds
	$(call run_tests,$(BUILD))
	$(call run_tests,$(SANITIZED_BUILD),-m 'not slow')

lint: WERROR = ON
lint:
	@$(INSTALL) lint
	@echo lint/structure.py
	@$(VENV)/bin/python lint/structure.py $(SOURCES)
	$(call build,$(BUILD),-DREQUANT_TESTS=ON)
	@echo $(CLANG_FORMAT)
	@$(CLANG_FORMAT) --dry-run --Werror $(SOURCES)
	sed -n 's/.*"file": "\(.*\.c\)".*/\1/p' $(BUILD)/compile_commands.json | sort -u | \
		xargs -d '\n' -n 4 -P $(JOBS) $(CLANG_TIDY) -p $(BUILD) --quiet
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

pins:
	@$(INSTALL) test
	$(call build,$(BUILD),-DREQUANT_TESTS=ON)
	rm -f tests/pins/*.json
	REQUANT_RECORD_PINS=1 REQUANT_BUILD=$(BUILD) $(VENV)/bin/pytest -q tests/pins

bench:
	@$(INSTALL) bench
	$(call build,$(BUILD),-DREQUANT_TESTS=ON)
	REQUANT_BUILD=$(BUILD) $(VENV)/bin/python -m bench.run $(BENCH_FLAGS)

stress:
	@$(INSTALL) stress $(MAKE) test-builds
	REQUANT_STRESS=1 REQUANT_BUILD=$(BUILD) $(VENV)/bin/pytest -s tests/convert/test_kills.py \
		tests/convert/test_scale.py tests/project/test_manual.py tests/model/test_architectures.py \
		tests/convert/export/test_export_families.py tests/verify/test_gguf_record.py \
		tests/serve/test_task_scores.py $(PYTEST_FLAGS)
	REQUANT_STRESS=1 REQUANT_BUILD=$(SANITIZED_BUILD) $(VENV)/bin/pytest -s tests/convert/test_faults.py \
		tests/formats/test_adapters.py::test_each_allocation_fails_in_turn tests/serve/test_soak.py \
		$(PYTEST_FLAGS)

fuzz:
	@$(INSTALL) fuzz
	cmake -S . -B $(FUZZ_BUILD) -DCMAKE_C_COMPILER=clang -DCMAKE_PREFIX_PATH="$(PREFIX)" \
		-DREQUANT_TESTS=ON -DREQUANT_SANITIZE=ON -DREQUANT_FUZZ=ON -DREQUANT_CUDA=OFF
	cmake --build $(FUZZ_BUILD) --parallel $(JOBS) --target fuzz requant-convert requant-export
	REQUANT_BUILD=$(FUZZ_BUILD) PYTHONPATH=.:tests $(VENV)/bin/python -m fuzz.campaign $(FUZZ_FLAGS)

release-check:
	@$(INSTALL) release $(MAKE) all
	REQUANT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/release $(PYTEST_FLAGS)

gpu-check gpu-kit: all
	cmake --build $(BUILD) --parallel $(JOBS) --target $@

# Versions that are already pinned stay, unless LOCK_FLAGS=--upgrade.
lock:
	@$(INSTALL) demo
	echo uv | $(VENV)/bin/uv pip compile - $(filter-out %/lock.txt,$(wildcard requirements/*.txt)) \
		--universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--quiet --output-file requirements/lock.txt $(LOCK_FLAGS)

clean:
	rm -rf $(BUILD) $(SANITIZED_BUILD) $(FUZZ_BUILD)
