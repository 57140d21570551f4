# `make demo` and `make test` do all their own set-up, in .venv. See docs/install.md.

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 4

# GPU=1 builds the CUDA kernels and installs JAX's CUDA plugin. It is the default where there is an NVIDIA GPU.
ifndef GPU
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo 1 || echo 0)
endif
ifeq ($(GPU),1)
EXTRAS := bench,test,cuda13
JAX_SPLITK_CPU_ONLY ?= 0
else ifeq ($(GPU),0)
EXTRAS := bench,test
JAX_SPLITK_CPU_ONLY ?= 1
else
$(error GPU must be 0 or 1, not "$(GPU)")
endif
export JAX_SPLITK_CPU_ONLY
# SLOW=1 runs the tests that are marked slow too. On a GPU they reach kernels that CI cannot run.
SLOW ?= $(GPU)
# The tests' processes share one GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE ?= false

# The name holds the settings, so that changing one builds again.
SETTINGS := $(GPU) $(JAX_SPLITK_CPU_ONLY) $(JAX_SPLITK_CUDA_ARCHITECTURES) $(CUDACXX)
INSTALLED := $(VENV)/installed-$(firstword $(shell echo '$(SETTINGS)' | cksum))

.PHONY: demo test install clean

demo: install
	$(VENV)/bin/python -m bench.demo

test: install
	$(VENV)/bin/python -m pytest $(if $(filter 1,$(SLOW)),,-m 'not slow') $(PYTEST_ARGS)

install: $(INSTALLED)

# The install is editable, so the folder jax_splitk is the package, and cannot hide it.
$(INSTALLED): pyproject.toml CMakeLists.txt $(shell find ffi -type f) | $(VENV)/bin/pip
	rm -f $(VENV)/installed-*
	$(VENV)/bin/python -m pip install --disable-pip-version-check --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf $(VENV) build dist
