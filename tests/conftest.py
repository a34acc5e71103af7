import gc
import logging
import math
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# On TensorFlow 2, tf.layers and rnn_cell exist only with this set before the import.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf.curvature.bound import BoundPrograms
from hvp_tf.runtime import joining
from tests.truth import IS_TF1, control_flow_version

tf.logging.set_verbosity(tf.logging.ERROR)


# The current TensorFlow runs every test that is not thorough. Of the slow ones, 1.15 runs only
# these, which meet its own control flow, files, servers, XLA and libraries.
SLOW_ON_TF1 = """
    autodiff/test_compiling.py::test_products  autodiff/test_custom_gradients.py
    autodiff/test_sequences.py::test_products  cli/test_foreign_files.py::test_every_command
    distributed/test_faults.py::test_training  distributed/test_signals.py::test_a_cluster_stops
    distributed/test_steps.py::test_unequal  export/  graph/test_control_flow.py
    graph/test_replay.py  curvature/test_operators.py  legacy_compat/  test_example.py
"""
# Of a grid in these places, 1.15 runs only the first case, since our own logic is what varies.
ONE_CASE_ON_TF1 = """
    autodiff/test_meaning.py::test_one_draw  autodiff/test_loop_postconditions.py  checking/
    autodiff/test_compiling.py  autodiff/test_sequences.py  cli/  curvature/  distributed/
    graph/test_replay.py::test_one_solve  methods/  optimize/  random_models/
    graph/test_control_flow.py::test_cube  graph/test_control_flow.py::test_stop_gradient
    rules/test_batching.py  runtime/test_averaging.py  solvers/  spectrum/
"""


def _is_in(item, places):
    return item.nodeid.startswith(tuple(f"tests/{place}" for place in places.split()))


def _repeats_current_line(item, seen):
    """Whether 1.15 may leave it out. `seen` holds the grids of which it has a case."""
    if item.get_closest_marker("slow") and not _is_in(item, SLOW_ON_TF1):
        return True
    grid = item.nodeid.partition("[")[0]
    is_further = grid in seen
    seen.add(grid)
    return is_further and _is_in(item, ONE_CASE_ON_TF1)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked so")


def pytest_collection_modifyitems(config, items):
    """Tests that are picked with -k or by their id all run."""
    if config.getoption("thorough") or config.getoption("keyword") or "::" in str(config.args):
        return
    kept, left_out, seen = [], [], set()
    for item in items:
        is_thorough = any(all(mark.args) for mark in item.iter_markers("thorough"))
        is_repeat = IS_TF1 and not is_thorough and _repeats_current_line(item, seen)
        (left_out if is_thorough or is_repeat else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_finish():
    # Building graphs sets off collections all the time. Spare them TensorFlow's own objects.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def session():
    """A default session on a fresh default graph."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        yield session


@pytest.fixture(params=["joined", "apart"])
def either_batching(request, monkeypatch):
    """Test batches are tiny, so steps join them. Large ones would stay apart."""
    if request.param == "apart":
        monkeypatch.setattr(joining, "_PASSES", math.inf)
    return request.param


@pytest.fixture
def tuned_at_once(monkeypatch):
    """A test makes too few products to repay their tuning."""
    monkeypatch.setattr(BoundPrograms, "draft", lambda *_: None)


@pytest.fixture(params=["ref", "resource"])
def variable_kind(request, session):
    """Makes `tf.get_variable` give each kind of variable in turn; None is TensorFlow's default."""
    use_resource = request.param and request.param == "resource"
    with tf.variable_scope(tf.get_variable_scope(), use_resource=use_resource):
        yield request.param


@pytest.fixture(params=["v1", "v2"])
def control_flow(request):
    with control_flow_version(request.param == "v2"):
        yield request.param


@pytest.fixture(autouse=True)
def _logging_is_on():
    """The command turns it off for its whole process."""
    yield
    logging.disable(logging.NOTSET)
