import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import variable

pytestmark = pytest.mark.usefixtures("variable_kind")


def computed(name, value):
    return tf.get_variable(name, initializer=value)


def names(variables):
    return [each.op.name for each in variables]


def test_by_identity_not_by_name(session):
    w, w_1 = variable(1.0), variable(1.0)
    assert names([w, w_1]) == ["w", "w_1"]
    w.load(7.0)
    assert names(hvp_tf.initialize_uninitialized()) == ["w_1"]
    assert session.run([w, w_1]) == [7, 1]
    with tf.Session() as second:
        assert names(hvp_tf.initialize_uninitialized(second)) == ["w", "w_1"]


@pytest.mark.slow
@pytest.mark.parametrize("variable_kind", ["resource"], indirect=True)
def test_few_runs_for_many_variables():
    class CountingSession(tf.Session):
        runs = 0

        def run(self, *arguments):
            self.runs += 1
            return super().run(*arguments)

    variables = [variable(index, name=f"v{index}") for index in range(1000)]
    with CountingSession() as session:
        assert len(hvp_tf.initialize_uninitialized(session)) == 1000
        assert session.runs == 2
        assert session.run(variables) == list(range(1000))


@pytest.mark.parametrize(("preset", "expected"), [(None, [2, 6, 7]), (10.0, [10, 30, 31])])
def test_initializers_that_read_variables(preset, expected, session):
    a = variable(2.0)
    b = computed("b", 3 * a)
    c = computed("c", b + 1)
    if preset:
        a.load(preset)
    hvp_tf.initialize_uninitialized(variables=[c, b, a])
    assert session.run([a, b, c]) == expected


def test_a_copy_of_a_random_variable(session):
    a = computed("a", tf.random.normal([5]))
    copies = [computed("b", a.read_value()), computed("c", tf.identity(a))]
    hvp_tf.initialize_uninitialized()
    np.testing.assert_array_equal(session.run(copies), [session.run(a)] * 2)


def test_only_the_chosen_variables(session):
    a, other = variable(2.0, name="a"), variable(1.0, name="other")
    b = computed("b", 3 * a)
    with pytest.raises(hvp_tf.HvpError, match="'b:0' reads 'a:0'"):
        hvp_tf.initialize_uninitialized(variables=[other, b])
    assert hvp_tf.initialize_uninitialized(variables=[]) == []
    assert names(hvp_tf.initialize_uninitialized(variables=[a, a])) == ["a"]
    assert names(hvp_tf.initialize_uninitialized()) == ["other", "b"]


def test_restore_then_add_adam(session, tmp_path):
    w = variable(5.0, np.float32)
    session.run(w.initializer)
    saver = tf.train.Saver()
    path = saver.save(session, str(tmp_path / "model"))
    with tf.Session() as restored:
        saver.restore(restored, path)
        optimizer = tf.train.AdamOptimizer(0.1)
        step = optimizer.minimize(w**2)
        assert set(names(hvp_tf.initialize_uninitialized())) == set(names(optimizer.variables()))
        assert restored.run([w, optimizer.get_slot(w, "m"), optimizer.get_slot(w, "v")]) == [
            5,
            0,
            0,
        ]
        restored.run(step)
        assert hvp_tf.initialize_uninitialized() == []
        assert restored.run(w) == pytest.approx(4.9)


def test_local_variables_and_tables(session, tmp_path):
    mean, update = tf.metrics.mean(tf.constant([1.0, 3.0]))
    offset = variable([10, 20], np.int64, trainable=False)
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["a", "b"], offset + 1), -1
    )
    looked_up = computed("looked_up", tf.cast(table.lookup(tf.constant("b")), tf.float32))
    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("x\ny\n")
    reader = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
    index = tf.lookup.StaticHashTable(reader, -1).lookup(tf.constant("y"))
    hvp_tf.initialize_uninitialized()
    session.run(update)
    offset.load([0, 0])
    assert hvp_tf.initialize_uninitialized() == []
    assert session.run([mean, looked_up, index, table.lookup(tf.constant("a"))]) == [2, 21, 1, 11]


def test_finalized_graph(session):
    built, late = variable(1.0), variable(2.0)
    initializer = hvp_tf.Initializer([built]).build()
    session.graph.finalize()
    assert names(initializer.run()) == names([built])
    with pytest.raises(hvp_tf.HvpError, match=r"finalized.*\.build\(\)"):
        hvp_tf.initialize_uninitialized(variables=[late])
