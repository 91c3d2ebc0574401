# Tests against the engines' real Python code, which needs no GPU but an environment of its own.

ENGINES_VENV ?= .venv-engines
ENGINES_PIP := $(ENGINES_VENV)/bin/pip install --quiet --no-compile

.PHONY: test-engines

test-engines: $(ENGINES_VENV)/.engines $(ENGINES_VENV)/.project $(ENGINES_VENV)/servers
	$(ENGINES_VENV)/bin/pytest tests/real_engines tests/inprocess/test_torch_helper.py

# The versions in others/ are not installed: a test chooses one by putting it on PYTHONPATH.
$(ENGINES_VENV)/.engines: tests/real_engines/requirements.txt tests/real_engines/engines.mk
	$(PYTHON) -m venv $(ENGINES_VENV)
	$(ENGINES_PIP) --requirement $<
	$(ENGINES_PIP) --no-deps compressed-tensors==0.20.1 xgrammar==0.2.9 vllm==0.35.0
	rm -rf $(ENGINES_VENV)/others
	$(ENGINES_PIP) --no-deps --target $(ENGINES_VENV)/others/vllm-0.30.0 vllm==0.30.0
	$(ENGINES_PIP) --no-deps --target $(ENGINES_VENV)/others/sglang-1.0.1 sglang==1.0.1
	find $(ENGINES_VENV)/others -name '*.so' -delete
	touch $@

$(ENGINES_VENV)/.project: pyproject.toml | $(ENGINES_VENV)/.engines
	$(ENGINES_PIP) --editable . 'pytest>=8' pytest-timeout nvidia-nvml-dev
	touch $@

# Real servers, for `gpuledger ramp` and the wrapper.
$(ENGINES_VENV)/servers: | $(ENGINES_VENV)/.engines
	micromamba create --yes --quiet --prefix $(abspath $@) --override-channels \
		--channel conda-forge 'llama.cpp=*=cpu*' 'ollama=*=cpu*'
