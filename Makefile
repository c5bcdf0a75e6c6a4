# Every target makes the environment that it needs.
PYTHON ?= python3
# cuda12 or cuda13, which cannot share an environment. The tests compile the kernels with its NVRTC, which needs no GPU.
CUDA ?= $(if $(wildcard .venv/lib/*/site-packages/cupy_cuda13x*),cuda13,cuda12)

# CI must end within 20 minutes on two slow cores.
TESTS = not thorough

.PHONY: demo test test-peers test-all lint bench bench-epoch bench-scaling bench-loader gpu-check soak

demo: .venv/.has-mpi
	.venv/bin/kilonet demo

# More processes than a small machine has cores, as many tests only wait for Slurm or for a time limit.
test: .venv/.has-dev
	.venv/bin/pytest -n 3 --dist worksteal -m '$(TESTS)'

test-peers: .venv-peers/.has-peers
	OMP_NUM_THREADS=1 .venv-peers/bin/pytest -n 2 --dist worksteal -m '$(TESTS)' tests/peers

test-all: TESTS =
test-all: test test-peers

lint: .venv/.has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

soak: .venv/.has-dev
	.venv/bin/python -m tests.soak $(ARGS)

bench: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/step.py --torch-python .venv-peers/bin/python $(ARGS)

bench-epoch: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/epoch.py --torch-python .venv-peers/bin/python $(ARGS)

bench-scaling: .venv/.has-mpi
	.venv/bin/python benchmarks/scaling.py $(ARGS)

bench-loader: .venv/.has-mpi .venv-peers/.has-peers
	.venv/bin/python benchmarks/loader.py --torch-python .venv-peers/bin/python $(ARGS)

gpu-check: .venv/.has-dev .venv-peers/.has-peers
	.venv/bin/python benchmarks/gpu_check.py --torch-python .venv-peers/bin/python $(ARGS)

.venv/bin/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.has-mpi: pyproject.toml | .venv/bin/python
	.venv/bin/pip install -q -e '.[mpi]'
	touch $@

.venv/.has-dev: pyproject.toml | .venv/bin/python
	.venv/bin/pip install -q -e '.[mpi,$(CUDA),dev]'
	touch $@ .venv/.has-mpi

# PyTorch gets its own environment, because its CUDA wheels displace CuPy's NVRTC.
.venv-peers/.has-peers: pyproject.toml | .venv-peers/bin/python
	.venv-peers/bin/pip install -q -e '.[peers]'
	touch $@
