import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# On TensorFlow 2, tf.layers and rnn_cell exist only with this set before the import.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import pytest
import tensorflow.compat.v1 as tf

tf.logging.set_verbosity(tf.logging.ERROR)


@pytest.fixture
def session():
    """A default session on a fresh default graph."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        yield session


@pytest.fixture(params=["ref", "resource"])
def variable_kind(request, session):
    """Makes `tf.get_variable` give each kind of variable in turn; None is TensorFlow's default."""
    use_resource = request.param and request.param == "resource"
    with tf.variable_scope(tf.get_variable_scope(), use_resource=use_resource):
        yield request.param


@pytest.fixture(params=["v1", "v2"])
def control_flow(request):
    switch = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    before = tf.control_flow_v2_enabled()
    switch[request.param == "v2"]()
    yield request.param
    switch[before]()
