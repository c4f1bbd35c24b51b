BIN := .venv/bin
RUN ?= runs/demo
ARGS ?=

.PHONY: demo test quick lint install install-dev

demo: install
	$(BIN)/treadle demo --run "$(RUN)" $(ARGS)

test: lint
	@scripts/setup images
	$(BIN)/pytest $(ARGS)

quick: lint
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install:
	@scripts/setup

install-dev:
	@scripts/setup dev
