PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test quick check bench gpu-check compare judge

run: $(INSTALLED)
	$(BIN)/overopt $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed/run.py $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# TRL and verl go into folders of their own, so that nothing else can come to depend on them.
# verl gets only what `import verl` needs.
VERL := verl==0.9.1 ray==2.61.0 msgpack tensordict==0.16.2 pyvers orjson importlib_metadata zipp
compare: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/trl trl==1.20.0
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/verl $(VERL)
	PYTHONPATH=.venv/trl:.venv/verl $(BIN)/python benchmarks/their_rewards.py
	PYTHONPATH=.venv/trl $(BIN)/python benchmarks/trl_losses.py
	PYTHONPATH=.venv/trl $(BIN)/python benchmarks/trl_checkpoints.py
	PYTHONPATH=.venv/trl $(BIN)/python benchmarks/trl_audit.py

# It needs micromamba, with which it installs llama.cpp.
judge: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/gguf gguf==0.19.0
	PYTHONPATH=.venv/gguf $(BIN)/python benchmarks/llama_judge.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('overopt needs Python 3.11 or later: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
