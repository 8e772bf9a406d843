PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-lowest lint proto

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder

test-slow: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable '.[slow]'
	$(BIN)/pytest -m slow

test-lowest:
	PYTHON=$(PYTHON) .ci/check-lowest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Ipmlang/proto=proto --python_out=. --pyi_out=. proto/*.proto

.venv/.base: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q pmlang
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
