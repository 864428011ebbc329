# Each target sets up .venv first. ARGS goes to the runner: make table2 ARGS="eval.limit=200"
# ONNX Runtime and Ray, which the tests need, have no builds for a newer Python than .python-version's.
PYTHON ?= $(shell command -v python$(shell cat .python-version) || echo python3)
BIN := .venv/bin
RUN := $(BIN)/python tasks/run.py
TABLES := $(basename $(notdir $(wildcard conf/table/*.yaml)))

.PHONY: install test test-oldest lint finetune hardware bench regress baseline claims replicate publish $(TABLES)

install: .venv/.openmmlab

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The stamp's name is the extra that it installs. PINNED=1 takes the versions that made the published results.
.venv/.openmmlab .venv/.dev .venv/.bench .venv/.lm-eval .venv/.hardware: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(if $(PINNED),--constraint constraints.txt) --editable '.[openmmlab,$*]'
	@# llm-compressor and MCT run on newer libraries than they allow.
	$(if $(filter bench,$*),$(BIN)/python -m pip install --quiet --no-deps llmcompressor==0.16.0 auto-round==0.17.0 \
		model-compression-toolkit==2.6.1 mct-quantizers==1.7.0 edge-mdt-cl==1.1.1)
	@# OpenCV's desktop build needs libGL, which servers often lack.
	@$(BIN)/python -c 'import cv2' 2>/dev/null || $(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless
	@touch $@ .venv/.openmmlab

$(TABLES): install
	@$(RUN) table=$@ $(ARGS)

llm: .venv/.lm-eval

finetune: install
	@$(BIN)/python -m quantlib_tasks.cli.finetune $(ARGS)

hardware: .venv/.hardware
	@$(BIN)/python -m quantlib_tasks.cli.hardware $(if $(liberty),"liberty=$(liberty)") $(ARGS)

replicate: $(filter-out amct llm frontier,$(TABLES))
	@$(MAKE) --no-print-directory claims

claims: install
	@$(BIN)/python -m quantlib_tasks.reports.claims $(patsubst output=%,%,$(filter output=%,$(ARGS)))

publish: install
	@$(BIN)/python -m quantlib_tasks.reports.publish $(ARGS)
	@$(BIN)/python -m quantlib_tasks.reports.claims results

regress: install
	@$(BIN)/python -m quantlib_tasks.cli.regress $(ARGS)

baseline: install
	@$(BIN)/python -m quantlib_tasks.cli.regress --update $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# The floors in pyproject.toml. The extras take the newest versions that go with them.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/floors.txt --editable '.[openmmlab,onnx,cluster,test]'
	.venv-oldest/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)
