PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed
TOOLS := $(VENV)/tools
PROGRAMS := $(if $(shell command -v micromamba),$(TOOLS)/bin/traefik $(TOOLS)/bin/kube-apiserver)
HELM := $(if $(shell command -v micromamba),$(TOOLS)/bin/helm)
PROGRAMS += $(HELM)
PROGRAMS += $(if $(shell command -v apt-get),$(VENV)/debian/usr/bin/promtool)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH):$(CURDIR)/$(TOOLS)/bin:$(CURDIR)/$(VENV)/debian/usr/bin

.PHONY: up test test-gpu test-vm lint bench pin manifests

# The example keeps its own state, apart from yours. Try `make up ARGS=--until-done`.
up: $(VENV)/bin/tidecell
	$(VENV)/bin/tidecell up examples/game-studio --fake-gpus 4 --state .tidecell --tear-down $(ARGS)

# tests/conftest.py chooses the number of workers, the order, and which worker gets which file.
test: $(INSTALLED) $(PROGRAMS)
	$(VENV)/bin/python -m compileall -q src
	tests/offline $(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(ARGS)

# This machine's own GPUs, which should be idle. With none, it says that it tried nothing.
test-gpu: $(INSTALLED)
	$(VENV)/bin/pytest tests/gpu/test_hardware.py $(ARGS)

# systemd, cgroup v2 and a kubelet, in an emulated guest. Try `make test-vm RELEASE=trixie`.
RELEASE ?= bookworm
test-vm: $(INSTALLED) $(HELM)
	TIDECELL_TEST_RELEASE=$(RELEASE) $(VENV)/bin/pytest --confcutdir tests/vm tests/vm $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(INSTALLED) $(PROGRAMS)
	$(VENV)/bin/python -m compileall -q src
	tests/offline $(VENV)/bin/python -m benchmarks $(ARGS)

# After a change to deploy/chart, from which the plain manifests in deploy are generated.
manifests: $(HELM)
	$(PYTHON) deploy/generate.py

# After a change to the dependencies in pyproject.toml. No pin may need a later Python than 3.11.0.
pin: $(INSTALLED)
	$(VENV)/bin/pip freeze --exclude tidecell | sed 's/+cpu$$//' > requirements-dev.txt

$(VENV)/bin/tidecell: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tidecell needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

# Apart from the above, since Ray and PyTorch are large.
$(INSTALLED): $(VENV)/bin/tidecell
	$(VENV)/bin/pip install --quiet --constraint requirements-dev.txt --editable '.[dev]'
	touch $@

# Without it, the one test that needs Traefik is skipped.
$(TOOLS)/bin/traefik: | $(INSTALLED)
	-micromamba create --yes --quiet --prefix $(CURDIR)/$(TOOLS) --channel conda-forge 'traefik>=3'

# Without these, tests/kubernetes is skipped.
$(TOOLS)/bin/kube-apiserver: | $(TOOLS)/bin/traefik
	-micromamba install --yes --quiet --prefix $(CURDIR)/$(TOOLS) --channel conda-forge \
		etcd kubernetes-server=1.34 kubernetes-client=1.34

# Without it, the tests of the chart are skipped.
$(TOOLS)/bin/helm: | $(TOOLS)/bin/kube-apiserver
	-micromamba install --yes --quiet --prefix $(CURDIR)/$(TOOLS) --channel conda-forge \
		kubernetes-helm=4

# Without it, the test of the alert rules is skipped. Installing its package would start a daemon.
$(VENV)/debian/usr/bin/promtool: | $(INSTALLED)
	-mkdir -p $(VENV)/debian && cd $(VENV)/debian && \
		{ apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && \
		dpkg-deb --extract *.deb . && rm *.deb
