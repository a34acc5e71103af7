# Each target sets up all that it needs, inside this folder.

PYTHON ?= python3
# TensorFlow 1.15 needs Python 3.7: one on PATH, or pyenv's, or else one from conda-forge.
PYTHON37 ?= $(shell for p in python3.7 $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.7*/bin/python; \
	do $$p -c '' 2>/dev/null && echo $$p && break; done)

PYTHON311 ?= $(shell python3.11 -c "" 2>/dev/null && echo python3.11)

TF1 = tensorflow==1.15.5 'protobuf<3.21' 'numpy<1.19'
GARAGE = .downloads/garage-2021.3.0
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-tf1 test-slow test-tf215 sweep sweep-rows random-models lint peers \
	benchmark benchmark-tf1 benchmark-keras real-garage real-stable-baselines ops-table soak learning releases

demo: .venv/examples.done
	.venv/bin/python examples/trpo.py $(ARGS)

PARALLEL = --numprocesses=auto --dist=worksteal

test: .venv/test.done peers
	.venv/bin/python -m pytest $(or $(ARGS),$(PARALLEL) -m 'not slow')

test-tf1: .venv-tf1/test.done peers
	.venv-tf1/bin/python -m pytest $(or $(ARGS),$(PARALLEL) -m 'not slow')

test-slow: .venv/test.done .venv-tf1/test.done peers
	.venv-tf1/bin/python -m pytest $(PARALLEL) -m slow
	.venv/bin/python -m pytest $(PARALLEL) -m slow

QUICK = tests/curvature/test_operators.py tests/optimize/test_honest_steps.py \
	tests/legacy_compat/test_contrib.py tests/legacy_compat/test_slim.py tests/test_docs.py

test-tf215: .venv-tf215/test.done
	.venv-tf215/bin/python -m pytest $(or $(ARGS),$(PARALLEL) $(QUICK))

# ARGS may name some, as in ARGS='2.0 2.13'. Each environment is removed after its test.
releases: .venv-releases/uv.done
	.venv-releases/uv/bin/python -m tests.releases $(ARGS)

THOROUGH = -m pytest --thorough $(PARALLEL)
SWEEP = $(THOROUGH) tests/sweep/test_sweep.py tests/checking/test_blame.py $(ARGS)

# oneDNN replaces some float32 kernels on TensorFlow 2. Its AVX2 ones have faults of their own.
sweep: .venv/test.done .venv-tf1/test.done
	.venv-tf1/bin/python $(SWEEP) $(TF1_ARGS)
	TF_ENABLE_ONEDNN_OPTS=0 .venv/bin/python $(SWEEP) tests/keras/test_trained.py -k 'not tf_keras'
	TF_ENABLE_ONEDNN_OPTS=1 ONEDNN_MAX_CPU_ISA=AVX2 .venv/bin/python $(SWEEP) \
		tests/rules/test_kernels.py tests/autodiff/test_per_example.py \
		-k 'not (blame or their_squares) or Conv or Pool'

sweep-rows: .venv/test.done .venv-tf1/test.done
	.venv-tf1/bin/python $(THOROUGH) tests/sweep/test_rows.py
	.venv/bin/python $(THOROUGH) tests/sweep/test_rows.py

random-models: .venv/test.done .venv-tf1/test.done
	.venv-tf1/bin/python -m tests.random_models --first=0 --count=1000
	.venv/bin/python -m tests.random_models --first=1000 --count=1000
	.venv/bin/python -m tests.keras.random_models --count=1000

lint: .venv/lint.done
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# BENCHMARK is update, first_step, curvature, keras_rebinding, respellings, cliffs, physics, methods,
# cluster, resnet, solves, structure, layer_table, uncertainty or least_squares.
BENCHMARK ?= update

.venv/least_squares.done: | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-deps tf-levenberg-marquardt==1.0.3
	touch $@

benchmark: .venv/test.done .venv/least_squares.done .venv-peers/peers.done peers
	.venv/bin/python -m benchmarks.$(BENCHMARK) $(ARGS)

benchmark-tf1: .venv-tf1/test.done .venv-peers/peers.done peers
	.venv-tf1/bin/python -m benchmarks.$(BENCHMARK) $(ARGS)

benchmark-keras: .venv-hub/hub.done
	.venv-hub/bin/python -m benchmarks.keras_products $(ARGS)

learning: .venv/mujoco.done
	.venv/bin/python -m benchmarks.learning $(ARGS)

soak: .venv/test.done .venv-tf1/test.done
	.venv/bin/python -m tests.distributed.soak $(ARGS)
	.venv-tf1/bin/python -m tests.distributed.soak $(ARGS)
	.venv/bin/python -m tests.distributed.endings
	.venv-tf1/bin/python -m tests.distributed.endings

real-garage: .venv-garage/garage.done
	.venv-garage/bin/python -m benchmarks.real_garage $(ARGS)

real-stable-baselines: .venv-stable/stable.done
	.venv-stable/bin/python -m benchmarks.real_stable_baselines $(ARGS)

ops-table: .venv/test.done .venv-tf1/test.done
	.venv-tf1/bin/python -m tests.sweep.table
	TF_ENABLE_ONEDNN_OPTS=0 .venv/bin/python -m tests.sweep.table

peers: $(GARAGE)

$(GARAGE): | .venv/bin/python
	.venv/bin/python -m pip download --quiet --no-deps --dest .downloads garage==2021.3.0
	tar -xzf $(GARAGE).tar.gz -C .downloads

# JAX and PyTorch live apart, so that both TensorFlow lines meet the same peers. PyTorch's libraries
# come without their requirements, which would bring torchvision and a CUDA build.
.venv-peers/peers.done: Makefile
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch==2.13.0 jax packaging tqdm \
		torchmetrics==1.9.0 accelerate==1.16.0
	.venv-peers/bin/python -m pip install --quiet --no-deps curvlinops-for-pytorch==3.0.1 \
		backpack-for-pytorch einconv einops linear_operator unfoldNd \
		laplace-torch==0.5.1 asdfghjkl==0.1a5 kronfluence==1.0.1
	touch $@

# KerasHub 0.32 does not import on Keras 3.16, and its backbones need no tensorflow-text.
.venv-hub/hub.done: pyproject.toml
	$(PYTHON) -m venv .venv-hub
	.venv-hub/bin/python -m pip install --quiet --editable . 'keras<3.16' jax \
		kagglehub regex sentencepiece tokenizers
	.venv-hub/bin/python -m pip install --quiet --no-deps keras-hub==0.32.0
	touch $@

.venv-releases/uv.done:
	$(PYTHON) -m venv .venv-releases/uv
	.venv-releases/uv/bin/python -m pip install --quiet uv
	touch $@

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/%.done: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-tf1/bin/python .venv-garage/bin/python: %/bin/python:
	$(if $(PYTHON37),$(PYTHON37) -m venv $*,micromamba create -qy -p ./$* -c conda-forge python=3.7 pip)
	$@ -m pip install --quiet --upgrade pip wheel
	$@ -m pip install --quiet $(TF1)

# TensorFlow is not named again, so the tests also show that installing us leaves it alone.
.venv-tf1/test.done: pyproject.toml | .venv-tf1/bin/python
	.venv-tf1/bin/python -m pip install --quiet --editable '.[test]'
	.venv-tf1/bin/python -m pip show tensorflow | grep -x 'Version: 1.15.5'
	touch $@

# garage is installed without its own long list of requirements. These are what its TRPO needs.
.venv-garage/garage.done: pyproject.toml | .venv-garage/bin/python
	.venv-garage/bin/python -m pip install --quiet $(TF1) --editable . \
		gym==0.17.2 akro dowel click psutil setproctitle scikit-image cma==2.7.0 ray decorator
	.venv-garage/bin/python -m pip install --quiet --no-deps tensorflow-probability==0.8.0 garage==2021.3.0
	touch $@

# The README's commands for someone who has another build of TensorFlow, which must stay the only one.
.venv-tf215/test.done: pyproject.toml
	$(if $(PYTHON311),$(PYTHON311) -m venv .venv-tf215,micromamba create -qy -p ./.venv-tf215 -c conda-forge python=3.11 pip)
	.venv-tf215/bin/python -m pip install --quiet tensorflow-cpu==2.15.1 pytest pytest-xdist
	.venv-tf215/bin/python -m pip install --quiet --no-deps --editable .
	.venv-tf215/bin/python -m pip install --quiet scipy tf-slim absl-py threadpoolctl tqdm
	! .venv-tf215/bin/python -m pip show --quiet tensorflow
	.venv-tf215/bin/python -c 'import tensorflow as tf; assert tf.__version__ == "2.15.1"'
	touch $@

# stable-baselines' TRPO needs MPI, which conda-forge has.
.venv-stable/stable.done: pyproject.toml
	micromamba create -qy -p ./.venv-stable -c conda-forge python=3.7 pip mpi4py mpich
	.venv-stable/bin/python -m pip install --quiet $(TF1) --editable . \
		gym==0.17.2 joblib pandas matplotlib 'opencv-python-headless<4.6'
	.venv-stable/bin/python -m pip install --quiet --no-deps stable-baselines==2.10.2
	touch $@
