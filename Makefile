PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow lint wheels

demo: .venv/.demo
	$(BIN)/fedling demo

test: .venv/.dev .venv-tflite/.ready
	$(BIN)/pytest -q -m "not slow"

test-slow: .venv/.dev .venv-tflite/.ready
	$(BIN)/pytest -q -m slow

MACHINE ?= aarch64
wheels: | $(BIN)/pip
	deploy/make_wheels $(BIN)/python wheels $(MACHINE)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Fedling needs Python 3.11 to 3.14. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. TensorFlow is large, so the first time takes a few minutes."
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@

# The interpreter of 32-bit Raspberry Pi OS. Its wheels end at Python 3.11; without it, its tests skip.
.venv-tflite/.ready: pyproject.toml constraints.txt
	rm -rf .venv-tflite
	if [ "$$(uname)" = Linux ] && python=$$(.ci/python 3.11) && "$$python" -m venv .venv-tflite; then \
		.venv-tflite/bin/python $(PIP_INSTALL) tflite-runtime==2.14.0 numpy==1.26.4 && \
		.venv-tflite/bin/python $(PIP_INSTALL) --constraint constraints.txt click cryptography msgspec paho-mqtt && \
		.venv-tflite/bin/python $(PIP_INSTALL) --no-deps --editable . ; \
	else mkdir -p .venv-tflite; fi
	@touch $@
