# Ray and rustbpe have no build for 3.15 yet, so 3.14 comes first.
PYTHON ?= $(firstword $(foreach name,python3.14 python3.15 python3,$(shell \
	$(name) -c 'import sys; sys.version_info >= (3, 14) and print("$(name)")' 2>/dev/null)))
# With BIN=DIRECTORY, the Python there is used as it is, and nothing is installed.
BIN := .venv/bin
INSTALLED := $(if $(filter .venv/bin,$(BIN)),.venv/installed)
WITH_PEERS := $(INSTALLED:=-peers)

CORPORA ?= $(HOME)/.cache/pipeline-corpora

.PHONY: run install test test-quick test-tools test-gpu lint bench bench-gpu

run: $(INSTALLED)
	$(BIN)/python -m pipeline $(or $(ARGS),trainer.steps=100)

install: $(INSTALLED)

# The export tests use llama.cpp and transformers 4.57 if `make test-tools` has installed them.
PYTEST = PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin" TRANSFORMERS_4_PYTHON=$(abspath $(wildcard .venv/transformers4/bin/python)) \
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

test: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-quick: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-tools: .venv/llama.cpp .venv/transformers4

# GPU_TESTS=paged runs the tests of paged optimizers, which allocate CUDA managed memory.
GPU_TESTS := gpu and not paged
test-gpu: SHELL := bash
test-gpu: $(INSTALLED)
	set -o pipefail; $(BIN)/python -u -m pytest -m "$(GPU_TESTS)" tests/gpu -v -n auto --maxprocesses 10 --dist worksteal $(ARGS) \
		| tee outputs/gpu-tests.log

BENCHMARKS := lora preference masked classification embedding evaluation grpo pretraining recipe busy_machine \
	chats encoding serving planning small_files
bench: export SAVE_RESULTS := 1
bench: $(WITH_PEERS)
	test -e $(CORPORA)/uniprot.txt || $(BIN)/python benchmarks/corpora.py real $(CORPORA)
	test -e $(CORPORA)/prose.jsonl || $(BIN)/python benchmarks/corpora.py prose $(CORPORA)
	test -e $(CORPORA)/kernel_openings.jsonl || $(BIN)/python benchmarks/corpora.py openings $(CORPORA)
ifndef ONLY
	test -e $(CORPORA)/proteins_100mb.txt || $(BIN)/python benchmarks/corpora.py proteins $(CORPORA) 100
	$(BIN)/python benchmarks/tokenizer_training.py $(CORPORA)/proteins_100mb.txt sentencepiece_bpe 1000 --peers sentencepiece
	$(BIN)/python benchmarks/tokenizer_training.py $(CORPORA)/kernel_docs.jsonl bpe 32768 --peers rustbpe
	$(BIN)/python benchmarks/tokenizer_training.py $(CORPORA)/prose.jsonl bpe 32768 --peers rustbpe
	$(BIN)/python benchmarks/generation.py $(CORPORA)/kernel_docs.jsonl
	for name in start_up first_run cpu_kernels memory_grid grpo_accuracy distillation; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done
endif
	for name in $(or $(ONLY),$(BENCHMARKS)); do $(BIN)/python benchmarks/$$name.py $(CORPORA) || exit 1; done
	$(BIN)/python benchmarks/update_docs.py

bench-gpu: $(INSTALLED)
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(BIN)/python benchmarks/gpu.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.14 or later is needed. Name one with PYTHON=..."; exit 1; }
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev,optuna,slurm]"
	@# pip would compile on one core. Like pip, go on if a library has a file that does not compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib pipeline || true
	$(BIN)/python -m pipeline.warm_up
	touch $@

.venv/installed-peers: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	touch $@

.venv/llama.cpp: | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge 'llama.cpp=*=cpu*'

# The .pth file makes torch and the other libraries of .venv visible behind this environment's own.
.venv/transformers4: | .venv/installed
	$(BIN)/python -m venv $@
	$@/bin/python -m pip install --quiet --no-compile 'transformers==4.57.*'
	ls -d $(CURDIR)/.venv/lib/python*/site-packages > "$$(ls -d $@/lib/python*/site-packages)/project.pth"
