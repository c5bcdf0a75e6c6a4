# Every target makes the environment that it needs.
PYTHON ?= python3
# cuda12 or cuda13, which cannot share an environment. The tests compile the kernels with its NVRTC, which needs no GPU.
CUDA ?= $(if $(wildcard .venv/lib/*/site-packages/cupy_cuda13x*),cuda13,cuda12)

OTHER_CUDA = $(filter-out $(CUDA),cuda12 cuda13)
ifneq ($(words $(OTHER_CUDA)),1)
$(error CUDA=$(CUDA): should be cuda12 or cuda13)
endif
DEV = .venv/.has-dev-$(CUDA)
# PyPI's PyTorch is built for CUDA 12 up to 2.10, and for CUDA 13 after it.
TORCH_cuda12 = torch<2.11
TORCH_cuda13 = torch>=2.11
SANITIZER_cuda12 = nvidia-cuda-sanitizer-api-cu12
SANITIZER_cuda13 = nvidia-cuda-sanitizer-api

.PHONY: demo test test-slow test-peers test-all lint bench bench-epoch bench-scaling bench-loader gpu-check soak

demo: .venv/.has-mpi
	.venv/bin/kilonet demo

# The tests' processes fill the cores, so BLAS's threads would only spin.
test test-slow: export OPENBLAS_NUM_THREADS = 1

test: $(DEV)
	.venv/bin/pytest -n 2 --dist worksteal -m 'not slow'

# More processes than a small machine has cores, as many of these only wait for Slurm or for a time limit.
test-slow: $(DEV)
	.venv/bin/pytest -n 3 --dist worksteal -m slow

test-peers: .venv-peers/.has-peers
	OMP_NUM_THREADS=1 .venv-peers/bin/pytest -n 2 --dist worksteal tests/peers

test-all: test test-slow test-peers

lint: $(DEV)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

soak: $(DEV)
	.venv/bin/python -m tests.soak $(ARGS)

bench: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/step.py --torch-python .venv-peers/bin/python $(ARGS)

bench-epoch: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/epoch.py --torch-python .venv-peers/bin/python $(ARGS)

bench-scaling: .venv/.has-mpi
	.venv/bin/python benchmarks/scaling.py $(ARGS)

bench-loader: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/loader.py --torch-python .venv-peers/bin/python $(ARGS)

gpu-check: .venv/.has-sanitizer-$(CUDA) .venv-torch-$(CUDA)/.has-torch
	.venv/bin/python benchmarks/gpu_check.py --torch-python .venv-torch-$(CUDA)/bin/python $(ARGS)

.venv/bin/python .venv-peers/bin/python .venv-torch-$(CUDA)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.has-mpi: pyproject.toml | .venv/bin/python
	.venv/bin/pip install -q -e '.[mpi]'
	touch $@

# The simulated GPU needs CuPy 14.3. With an older one its tests skip.
$(DEV): pyproject.toml | .venv/bin/python
	$(if $(wildcard .venv/lib/*/site-packages/cupy_$(OTHER_CUDA)x*),$(error .venv has $(OTHER_CUDA); remove it to use $(CUDA)))
	.venv/bin/pip install -q --upgrade -e '.[mpi,$(CUDA),dev]' 'cupy-$(CUDA)x<14.4'
	touch $@ .venv/.has-mpi

.venv/.has-sanitizer-$(CUDA): $(DEV)
	.venv/bin/pip install -q $(SANITIZER_$(CUDA))
	touch $@

.venv-torch-$(CUDA)/.has-torch: | .venv-torch-$(CUDA)/bin/python
	.venv-torch-$(CUDA)/bin/pip install -q '$(TORCH_$(CUDA))' torchvision timm
	touch $@

# PyTorch gets its own environment, because its CUDA wheels displace CuPy's NVRTC.
.venv-peers/.has-peers: pyproject.toml | .venv-peers/bin/python
	.venv-peers/bin/pip install -q -e '.[peers]'
	touch $@
