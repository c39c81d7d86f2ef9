# PYTHON only installs uv, so any version will do. uv finds or downloads the one in .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV_DIRECTORY := $(CURDIR)/.uv
UV := "$(UV_DIRECTORY)/bin/uv"
UV_REQUIREMENT := $(shell grep '^uv==' constraints.txt)
PIP_OPTIONS := --quiet --disable-pip-version-check --ignore-requires-python --only-binary=:all:

.PHONY: demo test lint constraints

demo: $(VENV)/.has-demo
	@$(BIN)/housecall demo $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: .uv/installed
	$(UV) pip compile pyproject.toml --extra dev --universal --upgrade --quiet --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt

# It runs outside the checkout, where pyenv would read .python-version and may lack that version.
# A distribution's Python may have pip or venv without the other.
.uv/installed: constraints.txt
	@rm -rf .uv
	@cd / && if $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -m pip install $(PIP_OPTIONS) --target "$(UV_DIRECTORY)" $(UV_REQUIREMENT); \
	else \
		$(PYTHON) -m venv "$(UV_DIRECTORY)" && \
		"$(UV_DIRECTORY)/bin/python" -m pip install $(PIP_OPTIONS) $(UV_REQUIREMENT); \
	fi >&2
	@touch $@

# An environment whose Python is too old is replaced.
$(VENV)/.has-%: pyproject.toml constraints.txt .uv/installed
	@echo "Installing Housecall and its '$*' extra into $(VENV). This takes a few minutes, once." >&2
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || \
		$(UV) venv --quiet --clear --seed $(VENV)
	@$(UV) pip install --python $(BIN)/python --compile-bytecode \
		--constraints constraints.txt --editable '.[$*]' >&2
	@touch $@
