# `make versions` runs a slice of the tests at both ends of the supported ranges: on the lower bounds
# of pyproject.toml, and on the newest release of everything. `make versions-oldest SLICE=tests/...`
# runs other tests. The environments are built by uv, which can resolve to lower bounds.
.PHONY: versions versions-oldest versions-newest

UV := .versions/tools/bin/uv
EXTRAS := torch,race,jax,keras
TEST_TOOLS := pytest pytest-timeout hypothesis orbax-checkpoint
REPORTED := numpy|torch|numba|triton|jax|optax|keras|tensorflow|scipy|matplotlib|pillow|rich|typer|pyyaml|tomli-w

SLICE := \
	tests/test_grid.py \
	tests/test_recipe_files.py \
	tests/test_torch_checkpoints.py \
	tests/test_jax_resume.py \
	tests/test_keras_saving.py \
	tests/test_keras_backends.py::test_on_tensorflow \
	tests/test_torch_scheduler.py \
	tests/test_torch_distributed.py::test_two_ranks_equal_one_process \
	tests/test_torch_hooks.py \
	tests/test_tf32.py \
	tests/test_jax_devices.py \
	tests/test_jax_versions.py \
	tests/test_keras_hooks.py \
	tests/test_tensorflow_hooks.py \
	tests/test_triton.py \
	tests/test_snapshot_travel.py \
	tests/test_doctor.py \
	tests/test_cli.py

versions: versions-oldest versions-newest

versions-oldest: .versions/oldest/pyvenv.cfg .versions/floors.txt
	$(call install_into,oldest) --constraint .versions/floors.txt
	$(call test_in,oldest)

versions-newest: .versions/newest/pyvenv.cfg
	$(call install_into,newest) --upgrade
	$(call test_in,newest)

install_into = $(UV) pip install --quiet --python .versions/$(1) --editable ".[$(EXTRAS)]" $(TEST_TOOLS)

define test_in
@.versions/$(1)/bin/python --version
@$(UV) pip freeze --quiet --python .versions/$(1) | grep -iE '^($(REPORTED))=='
OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1 \
	.versions/$(1)/bin/python -m pytest $(SLICE) $(ARGS)
endef

# Only talweg's own dependencies are held down, each to its very bound. If two bounds do not go
# together, the install fails, and does not move on to a later release.
.versions/floors.txt: pyproject.toml | $(UV)
	$(UV) pip compile --quiet --python .versions/oldest --resolution lowest-direct --no-deps --upgrade \
		--extra $(EXTRAS) --output-file $@ pyproject.toml

# uv downloads an interpreter that it cannot find. It finds pyenv's only if PYENV_VERSION names it.
.versions/oldest/pyvenv.cfg: RELEASE := 3.11
.versions/newest/pyvenv.cfg: RELEASE := 3.13
.versions/oldest/pyvenv.cfg .versions/newest/pyvenv.cfg: | $(UV)
	PYENV_VERSION=$(RELEASE) $(UV) venv --quiet --clear --python $(RELEASE) $(@D)

$(UV):
	$(PYTHON) -m venv --clear .versions/tools
	.versions/tools/bin/python -m pip install --quiet uv
