PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test lint bench gpu-check install-check sanitize

demo: .venv/installed-app
	$(BIN)/stkernels demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy stkernels models

bench: .venv/installed-dev
	$(BIN)/python -m pytest benchmarks/ --benchmark-compare

# Installs nothing, so that it works offline. It uses .venv if there is one.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(FLAGS)

# In a copy, so that the installed kernels stay the fast ones. It needs GCC.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/installed-dev
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files | tar -cT - | tar -xC build/sanitize
	cd build/sanitize && export PATH="$(abspath $(BIN)):$$PATH" \
	&& CUDA_HOME=. CXXFLAGS="-O1 -g1 $(SANITIZE)" python setup.py -q build_ext --inplace \
	&& LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive python -m pytest -q --capture=sys \
	-k "not triton and not cuda and not compile and not 720" \
	tests/test_stress.py tests/test_kernels.py tests/test_attention.py tests/test_pyramid.py \
	tests/test_replay.py

# FLAGS=--lowest tests the lower bound of each dependency.
install-check:
	$(PYTHON) tests/install_check.py $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch-geometric-temporal asks for packages that have no wheels, and the tests need none of them.
.venv/installed-app .venv/installed-dev: .venv/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --no-deps torch-geometric-temporal)
	touch $@
