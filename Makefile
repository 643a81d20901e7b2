BIN := .venv/bin
DATA ?= ../shared/data
TRAINING_SETS := segmentation/crackseg segmentation/sdnet_traced segmentation/marin_traced classification/metu \
	classification/sdnet negatives/graffiti negatives/aerial negatives/textures negatives/sdnet

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test check bench models

demo: .venv/base-installed
	$(BIN)/crack-streamer demo

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

check: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/base-installed
	$(BIN)/crack-streamer bench

models: .venv/dev-installed
	$(BIN)/crack-streamer train $(addprefix $(DATA)/,$(TRAINING_SETS)) --segmenter-steps 34000 --out runs/models
	cp runs/models/*.json runs/models/*.onnx runs/models/*.safetensors engines/

.venv/pyvenv.cfg: .python-version
	scripts/create-venv "$$(cat .python-version)" .venv

.venv/base-installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/base-installed
