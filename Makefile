.PHONY: demo test lint model accuracy wheel container container-lint container-pins gpu-check soak

# Any Python 3: it only installs uv.
PYTHON ?= python3
# `make demo CUDA=cuda13` (or cuda12) adds the GPU libraries.
CUDA ?=
DATA ?= ../shared/data
IMAGES ?= cpu gpu
UV = build/uv/bin/uv
INSTALL = $(UV) pip install --quiet --compile-bytecode --python .venv --editable
WITH_CUDA = $(if $(CUDA),$(CUDA)$(COMMA))
COMMA = ,

demo: .venv/run$(CUDA).done
	.venv/bin/gpudcis demo

test: .venv/dev$(CUDA).done
	.venv/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev$(CUDA).done
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

model: .venv/run$(CUDA).done
	$(INSTALL) ".[network]"
	.venv/bin/python model-recipe/build.py $(DATA)

accuracy: .venv/run$(CUDA).done
	.venv/bin/python model-recipe/study.py $(DATA)

wheel: | $(UV)
	$(UV) build --quiet --wheel
	@ls $(CURDIR)/dist/*.whl

# It runs outside the checkout, where pyenv does not apply .python-version to $(PYTHON).
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/build/uv"
	build/uv/bin/pip install --quiet uv

# uv finds the version in .python-version, or downloads it.
.venv/created.done: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

.venv/run$(CUDA).done: pyproject.toml .venv/created.done | $(UV)
	$(INSTALL) ".$(if $(CUDA),[$(CUDA)])"
	touch $@

.venv/dev$(CUDA).done: pyproject.toml .venv/created.done | $(UV)
	$(INSTALL) ".[$(WITH_CUDA)dev]"
	touch $@

# Needs root, micromamba, and Debian's debootstrap and buildah.
container:
	container/build.sh $(IMAGES)
	container/check.sh $(IMAGES)

container-lint: | $(UV)
	PATH="$(CURDIR)/build/uv/bin:$$PATH" container/lint.sh

container-pins: | $(UV)
	PATH="$(CURDIR)/build/uv/bin:$$PATH" container/pin.sh

# `make gpu-check CUDA=cuda13`. It uses the real slides in DATA if that exists.
gpu-check: .venv/dev$(CUDA).done
	.venv/bin/python -m benchmarks.gpu_check $(if $(wildcard $(DATA)),--data $(DATA))

soak: .venv/dev$(CUDA).done
	.venv/bin/python -m tests.batch.soak
