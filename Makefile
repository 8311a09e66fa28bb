PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MARKS := not slow
GPU_SECONDS ?= 570
GPU_TEST_SECONDS ?= 360

# Of the gigabytes that the tests install, only what they import is compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow pytest lint gpu

demo: .venv/base
	$(BIN)/tilewright generate $(MODEL) "Why is the sky blue?" --max-new-tokens 200

# Two workers share two cores, so the references' own threads would only spin. tests/conftest.py
# orders the files. A run's temporary files take gigabytes, so only the last failure's are kept.
test: .venv/dev
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

test-slow: MARKS := slow
test-slow: pytest

pytest: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		-m "$(MARKS)" -o tmp_path_retention_policy=failed -o tmp_path_retention_count=1

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Needs no network and installs nothing. The benchmarks run even if tests fail, in the time that the
# tests leave.
gpu: export PYTHONPATH := $(CURDIR)/src
gpu: export HF_HUB_OFFLINE := 1
gpu:
	@end=$$(($$(date +%s) + $(GPU_SECONDS))); \
	OMP_NUM_THREADS=1 timeout --signal INT --kill-after 10 $(GPU_TEST_SECONDS) \
		$(PYTHON) -m pytest -m gpu --quiet --tb short --numprocesses auto --dist worksteal \
		--continue-on-collection-errors; \
	tests=$$?; \
	$(PYTHON) -m benchmarks gpu --budget $$((end - $$(date +%s))) $(GPU_OPTIONS); \
	benchmarks=$$?; \
	[ $$tests = 0 ] || echo "the tests failed, or did not end in $(GPU_TEST_SECONDS) seconds"; \
	[ $$tests = 0 ] && [ $$benchmarks = 0 ]

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# uv unpacks PyTorch's CUDA libraries a minute sooner than pip does.
.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --no-cache --python $(BIN)/python --editable '.[dev]'
	touch $@ .venv/base
