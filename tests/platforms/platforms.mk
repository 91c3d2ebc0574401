# The shipped deployment files under real systemd, Docker and Kubernetes, on a simulated card.
# It needs root on x86-64 Debian. To run one platform: make test-platforms PLATFORMS=systemd

PLATFORMS ?= systemd compose containers kubernetes

.PHONY: test-platforms

test-platforms: $(VENV)/.test
	$(BIN)/python -m tests.platforms $(PLATFORMS:%=tests/platforms/test_%.py)
