"""The session with no cluster: checkpoints, hooks and scaffolds."""

import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, distributed
from tests.distributed.problem import Problem
from tests.export.conftest import url  # noqa: F401


def train(folder, until, sizes, **options):
    """Adds 1 to each variable in each iteration."""
    cluster = distributed.Cluster()
    with tf.Graph().as_default():
        with cluster.shared():
            tf.train.get_or_create_global_step()
            split = {
                "partitioner": tf.fixed_size_partitioner(2),
                "initializer": tf.ones_initializer,
            }
            named = {name: tf.get_variable(name, [size], **split) for name, size in sizes.items()}
        with cluster.local():
            named["own"] = tf.get_variable("own", initializer=[0.0])
        add = [variable.assign_add(tf.ones_like(variable)) for variable in tf.trainable_variables()]
        values = {name: tf.convert_to_tensor(variable)[-1] for name, variable in named.items()}
        with cluster.session(checkpoint_dir=folder, **options) as session:
            session.repeat(lambda _: session.run(add), until=until)
            return session.run(values)


def test_resumes_and_names_the_variables_that_are_new(tmp_path, caplog):
    assert train(tmp_path, 3, {"old": 4}) == {"old": 4, "own": 3}
    assert train(tmp_path, 5, {"old": 4, "new": 2}) == {"old": 6, "new": 3, "own": 2}
    assert "lacks new/part_0, new/part_1" in caplog.text
    assert "at step 3" in caplog.text
    assert train(tmp_path, 5, {"old": 4, "new": 2}) == {"old": 6, "new": 3, "own": 0}
    assert dict(tf.train.list_variables(str(tmp_path))).keys() == {"global_step", "old", "new"}


def test_few_checkpoints_are_kept_and_each_has_its_graph(tmp_path):
    for until in (4, 9):
        train(tmp_path, until, {"w": 2}, save_seconds=0)
    indices = sorted(path.stem for path in tmp_path.glob("*.index"))
    assert len(indices) == 5
    assert indices == sorted(path.stem for path in tmp_path.glob("*.meta"))


def save_plainly(folder, steps):
    """As a program without hvp_tf does: the `checkpoint` file gets absolute paths."""
    with tf.Graph().as_default(), tf.Session() as session:
        step = tf.train.get_or_create_global_step()
        w = tf.get_variable("w", [2])
        saver = tf.train.Saver()
        for number in steps:
            session.run([step.assign(number), w.assign([number] * 2)])
            saver.save(session, str(folder / "model.ckpt"), number)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("original_goes_on", [False, True])
def test_training_in_a_copied_folder_leaves_the_original_alone(original_goes_on, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    save_plainly(original, [1, 2])
    shutil.copytree(original, copy)
    if original_goes_on:
        shutil.rmtree(original)
        save_plainly(original, [7])
    before = contents(original)
    assert train(copy, 10, {"w": 2}, save_seconds=0)["w"] == 10
    assert contents(original) == before
    assert len(list(copy.glob("*.index"))) == 5


def test_a_checkpoint_that_lies_elsewhere_is_only_read(tmp_path):
    original, folder = tmp_path / "original", tmp_path / "run"
    save_plainly(original, [2])
    folder.mkdir()
    shutil.copy(original / "checkpoint", folder)
    before = contents(original)
    assert train(folder, 10, {"w": 2}, save_seconds=0)["w"] == 10
    assert contents(original) == before


def test_a_foreign_or_damaged_checkpoint_is_refused_and_left_alone(tmp_path):
    train(tmp_path, 1, {"w": 2})
    latest = tmp_path / tf.train.latest_checkpoint(str(tmp_path))
    with pytest.raises(HvpError, match=r"w is float32 \[4\] here, but float32 \[2\]"):
        train(tmp_path, 2, {"w": 4})
    for suffix, message in ((".data-00000-of-00001", "damaged"), (".index", "damaged")):
        path = latest.with_name(latest.name + suffix)
        path.write_bytes(path.read_bytes()[:9])
        with pytest.raises(HvpError, match=message):
            train(tmp_path, 2, {"w": 2})
    path.unlink()
    with pytest.raises(HvpError, match="is missing"):
        train(tmp_path, 2, {"w": 2})


def test_hooks_count_only_the_users_runs_and_can_stop_the_loop(session, tmp_path):
    class Counter(tf.train.SessionRunHook):
        runs = 0

        def after_run(self, context, _):
            self.runs += 1
            if self.runs == 3:
                context.request_stop()

    step, problem, counter = tf.train.get_or_create_global_step(), Problem(exact=True), Counter()
    problem.region.build()
    seen = []
    with distributed.Cluster().session(checkpoint_dir=tmp_path, hooks=[counter]) as monitored:

        def iterate(number):
            seen.append((number, problem.region.step(problem.feed(), monitored).accepted))
            problem.params.set(problem.params.get(monitored), monitored)
            monitored.save()
            monitored.run(step)

        monitored.repeat(iterate)
    assert seen == [(0, True), (1, True), (2, True)]
    assert tf.train.load_variable(str(tmp_path), "global_step") == 3


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
def test_an_iteration_that_raises_is_not_saved(session, tmp_path, error):
    tf.train.get_or_create_global_step()
    add = tf.Variable(0, name="value").assign_add(1)

    def iterate(step):
        monitored.run(add)
        if step == 2:
            raise error

    monitored = distributed.Cluster().session(checkpoint_dir=tmp_path, save_seconds=0)
    with monitored, pytest.raises((ZeroDivisionError, distributed.ClusterError)):
        monitored.repeat(iterate)
    assert tf.train.load_variable(str(tmp_path), "value") == 2


def test_tensorflows_hooks_work_where_the_iterations_run_nothing(session, tmp_path):
    tf.train.get_or_create_global_step()
    hooks = [
        tf.train.StopAtStepHook(last_step=4),
        tf.train.CheckpointSaverHook(str(tmp_path), save_steps=9),
    ]
    seen = []
    with distributed.Cluster().session(hooks=hooks) as monitored:
        monitored.repeat(seen.append, until=9)
    assert seen == [0, 1, 2, 3]
    assert tf.train.load_variable(str(tmp_path), "global_step") == 4


def test_a_scaffold_is_merged(session, tmp_path):
    start = tf.placeholder(tf.int32, [])
    shared, own = tf.Variable(start, name="shared"), tf.Variable(0, name="own")
    double = shared.assign_add(shared)
    scaffold = tf.train.Scaffold(
        init_feed_dict={start: 4},
        init_fn=lambda _, session: session.run(double),
        local_init_op=own.assign_add(3).op,
        saver=tf.train.Saver({"renamed": shared}),
    )
    cluster = distributed.Cluster()
    roles = cluster.declare(saved=[shared], local=[own])
    with cluster.session(checkpoint_dir=tmp_path, scaffold=scaffold, variables=roles) as monitored:
        assert monitored.run([shared, own]) == [8, 3]
        assert np.array_equal(monitored.mean([[1, 2]], weight=3), [[1, 2]])
    assert tf.train.list_variables(str(tmp_path)) == [("renamed", [])]


@pytest.mark.parametrize(
    ("field", "message"),
    [("init_op", "cannot be merged"), ("local_init_op", "would reset it"), ("saver", "leaves out")],
)
def test_a_scaffold_that_would_lose_state_is_refused(session, tmp_path, field, message):
    first, _ = tf.Variable(1), tf.Variable(2)
    value = tf.train.Saver([first]) if field == "saver" else first.initializer
    scaffold = tf.train.Scaffold(**{field: value})
    with pytest.raises(HvpError, match=message):
        distributed.Cluster().session(checkpoint_dir=tmp_path, scaffold=scaffold)


def test_a_folder_whose_name_looks_like_a_glob(tmp_path):
    folder, lookalike = tmp_path / "sizes[64,64]", tmp_path / "sizes6"
    train(lookalike, 2, {"w": 2}, save_seconds=0)
    before = contents(lookalike)
    for until in (4, 9):
        assert train(folder, until, {"w": 2}, save_seconds=0)["w"] == until + 1
    assert len([name for name in contents(folder) if name.endswith(".index")]) == 5
    assert contents(lookalike) == before


@pytest.mark.parametrize("content", [None, b"", b"junk", b"\xff\xfe"])
def test_resumes_from_the_newest_whole_checkpoint_if_the_list_is_lost(content, tmp_path, caplog):
    save_plainly(tmp_path, [9, 10, 11])
    next(tmp_path.glob("*-11.data*")).unlink()
    (tmp_path / "checkpoint").unlink()
    if content is not None:
        (tmp_path / "checkpoint").write_bytes(content)
    before = {name: data for name, data in contents(tmp_path).items() if name != "checkpoint"}
    assert train(tmp_path, 11, {"w": 2})["w"] == 11
    assert "at step 10" in caplog.text
    assert before.items() <= contents(tmp_path).items()


def test_a_checkpoint_without_its_values_says_so(tmp_path):
    save_plainly(tmp_path, [1])
    next(tmp_path.glob("*.data*")).unlink()
    with pytest.raises(distributed.ClusterError, match="has no .data file"):
        train(tmp_path, 2, {"w": 2})


@pytest.mark.parametrize("size", [4, 6])
def test_a_renamed_variable_is_refused(tmp_path, size):
    train(tmp_path, 3, {"kept": 2, "old": 4})
    before = contents(tmp_path)
    with pytest.raises(HvpError, match="has old and no new"):
        train(tmp_path, 20, {"kept": 2, "new": size}, save_seconds=0)
    assert contents(tmp_path) == before


def test_another_optimizer_is_no_other_model(tmp_path):
    for until, optimizer in enumerate([tf.train.AdamOptimizer(), tf.train.RMSPropOptimizer(1)], 1):
        with tf.Graph().as_default():
            step, w = tf.train.get_or_create_global_step(), tf.get_variable("w", [2])
            update = optimizer.minimize(tf.reduce_sum(w**2))
            with distributed.Cluster().session(checkpoint_dir=tmp_path) as session:
                assert session.run(step) == until - 1
                session.repeat(lambda _, run=session.run, op=update: run(op), until=until)


def test_rotation_spares_variables_that_the_model_has_lost(tmp_path):
    train(tmp_path, 3, {"kept": 2, "head": 4})
    train(tmp_path, 12, {"kept": 2}, save_seconds=0, max_to_keep=2)
    steps = [int(path.stem.rpartition("-")[2]) for path in tmp_path.glob("*.index")]
    assert {0, 3} <= set(steps)
    assert len([step for step in steps if step > 3]) == 2
    assert tf.train.load_variable(str(tmp_path / "model.ckpt-3"), "head").tolist() == [4] * 4
    train(tmp_path, 20, {"kept": 2}, save_seconds=0, max_to_keep=None)
    assert len(list(tmp_path.glob("*.index"))) >= len(steps) + 8


def test_one_job_holds_a_folder_until_it_ends_or_is_killed(tmp_path):
    with tf.Graph().as_default():
        tf.train.get_or_create_global_step()
        with distributed.Cluster().session(checkpoint_dir=tmp_path):  # noqa: SIM117
            with pytest.raises(HvpError, match="Another job"):
                train(tmp_path / ".", 1, {"w": 2})
    holding = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.lockf(f, 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", holding, f"{tmp_path}/.lock"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(HvpError, match="Another job"):
            train(tmp_path, 1, {"w": 2})
        other.kill()
    assert train(tmp_path, 1, {"w": 2})["w"] == 2


def test_a_checkpoint_is_written_once(tmp_path):
    for _ in range(2):
        train(tmp_path, 3, {"w": 4})
        assert sorted(p.stem for p in tmp_path.glob("*.index")) == ["model.ckpt-0", "model.ckpt-3"]


def test_a_change_within_a_step_is_saved(session, tmp_path):
    tf.train.get_or_create_global_step()
    parts = tf.get_variable("w", [4], partitioner=tf.fixed_size_partitioner(2))
    change = list(parts)[1].assign([5, 6])
    with distributed.Cluster().session(checkpoint_dir=tmp_path) as monitored:
        monitored.run(change)
    assert tf.train.load_variable(str(tmp_path), "w")[2:].tolist() == [5, 6]


def test_a_full_disk_gets_one_line_and_loses_nothing(tmp_path):
    train(tmp_path, 1, {"w": 100_000})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(distributed.ClusterError, match=r"^Cannot save in [^\n]*$"):
            train(tmp_path, 2, {"w": 100_000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert train(tmp_path, 1, {"w": 100_000})["w"] == 2


def embed(folder, shards, strategy, is_resource=True, is_hidden=False):
    """Each id's row, which the first run sets to the id."""
    with tf.Graph().as_default():
        step, ids = tf.train.get_or_create_global_step(), tf.range(6)
        split = {"partitioner": tf.fixed_size_partitioner(shards) if shards else None}
        table = tf.get_variable("table", [6, 1], use_resource=is_resource, **split)
        tf.get_variable("dense", [6], **split)
        if is_hidden:
            table = [1 * part for part in (table if shards else [table])]
        rows = tf.nn.embedding_lookup(table, ids, partition_strategy=strategy)[:, 0]
        loss = tf.reduce_sum((rows - tf.cast(ids, tf.float32)) ** 2)
        fit = tf.train.GradientDescentOptimizer(0.5).minimize(loss, step)
        with distributed.Cluster().session(checkpoint_dir=folder) as session:
            session.repeat(lambda _: session.run(fit), until=1)
            return session.run(rows).round().tolist()


@pytest.mark.parametrize(
    ("first", "then", "is_sound"),
    [
        ((2, "mod"), (3, "mod"), False),
        ((2, "mod", False), (0, "mod", False), False),
        ((0, "mod"), (2, "mod"), False),
        ((2, "mod"), (2, "div"), False),
        ((2, "mod", True, True), (0, "mod", True, True), False),
        ((2, "mod"), (2, "mod"), True),
        ((2, "div"), (3, "div"), True),
    ],
)
def test_an_embedding_resumes_with_its_own_rows_or_is_refused(tmp_path, first, then, is_sound):
    assert embed(tmp_path, *first) == list(range(6))
    if is_sound:
        assert embed(tmp_path, *then) == list(range(6))
    else:
        with pytest.raises(HvpError, match="embedding .* permuted"):
            embed(tmp_path, *then)


def test_an_embedding_whose_graph_is_lost_must_keep_its_shards(tmp_path):
    embed(tmp_path, 2, "div")
    for path in tmp_path.glob("*.meta"):
        path.write_bytes(path.read_bytes()[:100])
    assert embed(tmp_path, 2, "div") == list(range(6))
    with pytest.raises(HvpError, match="embedding table .* permuted"):
        embed(tmp_path, 3, "div")


def test_a_renaming_under_another_variables_name_is_refused(tmp_path):
    train(tmp_path, 1, {"k": 2, "k/a": 2})
    with pytest.raises(HvpError, match="has k/a and no k/b"):
        train(tmp_path, 2, {"k": 2, "k/b": 2})


def test_a_job_resumes_at_a_url(url):  # noqa: F811
    assert train(url, 1, {"w": 2})["w"] == 2
    assert train(url, 2, {"w": 2}) == {"w": 3, "own": 1}
