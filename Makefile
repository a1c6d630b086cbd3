PYTHON ?= python3
CUDA ?= 13
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Only the modules that are used get compiled, so they must be allowed to keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-peers test-install test-large test-faults test-network test-slurm test-notebooks test-stand-in test-array-api gpu-wheels test-gpu lint docs pictures bench

demo: .venv/has-examples
	$(BIN)/python examples/train_classifier.py

test: .venv/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: .venv/has-test
	$(BIN)/python -m pytest -m 'slow and not large and not faults' -n 2 --dist worksteal \
		$(shell grep -rl --include='test_*.py' mark.slow tests | sort)

PEER_TESTS := $(sort $(shell find tests -name '*_peers.py'))

# In the files' own order: the longest has one test, so pytest-xdist would leave it for last.
test-peers: .venv/has-test .venv/has-peers
	$(BIN)/python -m pytest -m 'peers and not large' -n 2 --dist loadfile --no-loadscope-reorder $(PEER_TESTS)

# What depends most on the versions of others: the ops, the kernels, Dask's private names, and the file formats.
OLDEST_TESTS := tests/ops/test_table.py tests/ops/test_matrices.py tests/ops/test_signed_zeros.py \
	tests/onnx tests/kernels/test_cache.py tests/kernels/test_kernels.py tests/kernels/test_simd.py \
	tests/runtime/client/test_cluster.py tests/runtime/dask/test_private_api.py tests/base/test_errors.py tests/runtime/test_interrupts.py \
	tests/runtime/transport/test_wire.py tests/io/checkpoint/test_checkpoints.py tests/io/interop/test_dask_arrays.py \
	tests/io/interop/test_dask_collection.py tests/io/interop/test_pickling.py tests/io/interop/test_xarray.py \
	tests/io/zarr/test_cf.py tests/io/zarr/test_zarr.py tests/io/test_csv.py tests/io/test_weight_files.py

# These run the table of ops again for the planner's sake, which no version of others changes.
PLANNER_TESTS := in_tiles or reference_evaluator or as_at_scale or over_three_locales or every_op_on_a_real_cluster

test-oldest: .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal -k 'not ($(PLANNER_TESTS))' $(OLDEST_TESTS)

test-install: .venv/has-test
	$(BIN)/python -m pytest -m install tests/examples

test-large: .venv/has-test .venv/has-peers
	$(BIN)/python -m pytest -m large -s

test-faults: .venv/has-test
	$(BIN)/python -m pytest -m 'faults or not faults' -s $(shell find tests -name "test_*_faults.py")

test-network: .venv/has-test
	$(BIN)/python -m pytest -m network -s -rs tests/runtime/network

test-slurm: .venv/has-test .venv/has-slurm
	$(BIN)/python -m pytest -m slurm -s tests/runtime/slurm

test-notebooks: .venv/has-test .venv/has-notebooks
	$(BIN)/python -m pytest -n 2 --dist loadfile -m notebooks tests/notebooks

test-stand-in: .venv/has-test .venv/has-stand-in
	$(BIN)/python -m pytest -m stand_in -n 2 --dist worksteal tests/gpu

# ARRAY_API_TESTS names a checkout of data-apis/array-api-tests, with its submodule. The suite writes into its folder.
test-array-api: .venv/has-test .venv/has-array-api
	rm -rf build/array-api-tests && mkdir -p build
	cp -r $(or $(ARRAY_API_TESTS),$(error set ARRAY_API_TESTS to the suite's folder)) build/array-api-tests
	cd build/array-api-tests && ARRAY_API_TESTS_VERSION=2024.12 ARRAY_API_TESTS_MODULE=locograd \
		$(CURDIR)/$(BIN)/python -m pytest -c /dev/null --rootdir . array_api_tests --max-examples 20 --disable-deadline \
		--quiet --disable-warnings --xfails-file $(CURDIR)/tests/array_api/known_differences.txt

WHEELS := build/gpu-wheels
RESULTS ?= build/gpu-results
MARKER ?= gpu
GPU_PYTHON ?= 3.12

# For a GPU machine without a network, which has its own NumPy, SciPy, numba, CuPy, cuDNN, NCCL and PyTorch.
gpu-wheels: | $(BIN)/python
	rm -rf $(WHEELS)
	$(BIN)/python -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2014 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) '.[cudnn]' pytest-timeout pytest-xdist
	rm $(WHEELS)/numpy-* $(WHEELS)/numba-* $(WHEELS)/llvmlite-*

ifeq ($(wildcard $(WHEELS)),)
test-gpu: .venv/has-test .venv/has-peers .venv/has-cuda$(CUDA)
	$(BIN)/python -m tests.gpu.parts --results $(RESULTS) --marker $(MARKER) $(PARTS)
else
test-gpu: build/gpu-site
	PYTHONPATH=$(CURDIR)/build/gpu-site:$(CURDIR) $(PYTHON) -m tests.gpu.parts --results $(RESULTS) --marker $(MARKER) $(PARTS)
endif

build/gpu-site: $(WHEELS)
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $@ $(WHEELS)/*.whl

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs
	@echo "The manual is in build/docs/index.html"

pictures: .venv/has-examples
	$(BIN)/python docs/pictures/draw.py

bench: .venv/has-peers
	$(BIN)/python -m benchmarks $(WORKLOADS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra of pyproject.toml that is installed.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

.venv-oldest/constraints.txt: pyproject.toml .ci/oldest.py
	$(PYTHON) -m venv --clear .venv-oldest
	$(PYTHON) .ci/oldest.py > $@.new
	$(subst $(BIN),.venv-oldest/bin,$(PIP)) --only-binary :all: --constraint $@.new --editable '.[test]'
	mv $@.new $@
