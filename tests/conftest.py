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
from tests.truth import control_flow_version

tf.logging.set_verbosity(tf.logging.ERROR)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked so")


def pytest_collection_modifyitems(config, items):
    """Tests that are picked with -k or by their id all run."""
    if config.getoption("thorough") or config.getoption("keyword") or "::" in str(config.args):
        return
    kept, left_out = [], []
    for item in items:
        is_thorough = any(all(mark.args) for mark in item.iter_markers("thorough"))
        (left_out if is_thorough else kept).append(item)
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
