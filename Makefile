PYTHON ?= python3
BIN := .venv/bin
LEGACY_BIN := .venv-legacy/bin

# The first of these interpreters that runs. From /, because pyenv's shims obey .python-version.
find_python = $(shell cd / && for name in $(1); do \
	$$name -c 'import sys; print(sys.executable)' 2>/dev/null && break; done)

# .venv uses .python-version's interpreter if it is installed, unless PYTHON is given.
ifeq ($(origin PYTHON),file)
VENV_PYTHON = $(call find_python,python$(shell cat .python-version) $(PYTHON))
else
VENV_PYTHON = $(PYTHON)
endif
HAS_ROS_WHEELS := $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 15))'

# spconv has no build past Python 3.13, and NumPy 1.26, which ROS ships, has none past 3.12.
LEGACY_PYTHON ?= $(call find_python,python3.11 python3.12 python3.10)
LEGACY_PINS ?= 'numpy==1.26.*' 'torch==2.13.0'

.PHONY: demo test test-nodes lint legacy-env test-legacy gpu reference

demo: .venv/installed
	@$(BIN)/pt3 demo

# The nodes' tests wait on real clocks, so they run last, beside at most the target WITH_NODE_TESTS.
test: .venv/installed-for-tests
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore test/nodes
	$(MAKE) -j2 --output-sync=target test-nodes $(WITH_NODE_TESTS)

test-nodes: .venv/installed-for-tests
	@if $(HAS_ROS_WHEELS); then OMP_WAIT_POLICY=passive $(BIN)/python -m pytest test/nodes; \
	else echo "SKIPPED test/nodes: rclpy has no build for $$($(BIN)/python -V)"; fi

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

legacy-env: .venv-legacy/installed

# The import fails the job where spconv's tests would be skipped. This environment compiles its own
# kernels anyway, so it checks their indices at little cost.
test-legacy: export NUMBA_BOUNDSCHECK = 1
test-legacy: export OMP_WAIT_POLICY = passive
test-legacy: .venv-legacy/installed
	$(LEGACY_BIN)/python -c 'import spconv.pytorch'
	$(LEGACY_BIN)/python -m pytest -k spconv test/ops/test_backends.py test/models/test_checkpoints.py test/benchmarks/test_bench.py
	$(LEGACY_BIN)/python -m pytest test/io/test_clouds.py test/io/test_files.py test/models/test_stored_weights.py
	$(LEGACY_BIN)/python -m pytest test/terrain
	$(LEGACY_BIN)/pt3 demo --scans 5 --out "$$(mktemp -d)/demo"

# In the current environment if it has the dependencies, so that it also works offline; else in .venv.
gpu:
	@if $(PYTHON) -c 'import hypothesis, pt3_perception.cli.main, triton, xdist' 2>/dev/null; \
	then $(PYTHON) scripts/gpu_check.py $(SCANS); \
	else $(MAKE) .venv/installed && $(BIN)/pip install --quiet hypothesis pytest-xdist \
		&& $(BIN)/python scripts/gpu_check.py $(SCANS); fi

reference: .venv/installed
	$(BIN)/python scripts/reference.py

.venv/pyvenv.cfg:
	$(VENV_PYTHON) -m venv .venv
	touch .venv/COLCON_IGNORE

.venv/installed: setup.py package.xml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: .venv/installed scripts/ros_for_tests.py
	$(BIN)/pip install --quiet --editable '.[test]'
	$(BIN)/pip install --quiet --no-deps nuscenes-devkit
	if $(HAS_ROS_WHEELS); then $(BIN)/python scripts/ros_for_tests.py; fi
	touch $@

.venv-legacy/pyvenv.cfg:
	$(or $(LEGACY_PYTHON),$(error .venv-legacy needs Python 3.10 to 3.12: set LEGACY_PYTHON)) -m venv .venv-legacy
	touch .venv-legacy/COLCON_IGNORE

.venv-legacy/installed: setup.py package.xml | .venv-legacy/pyvenv.cfg
	$(LEGACY_BIN)/pip install --quiet $(LEGACY_PINS) --editable '.[spconv]' hypothesis pytest triton
	touch $@
