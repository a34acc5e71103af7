import itertools
import json
import os
import subprocess
import sys

import pytest
from absl import flags

from hvp_tf import HvpError, distributed

HOSTS = ["--ps_hosts=a:1, b:1", "--worker_hosts=c:1,[::1]:2,d:3"]


def parse(*arguments, values=None):
    values = values if values is not None else flags.FlagValues()
    distributed.define_flags(values)
    distributed.define_flags(values)
    values(["program", *arguments])
    cluster = distributed.Cluster.from_flags(values)
    return cluster.is_server, cluster.is_chief, cluster.task_index, cluster.num_workers


def test_flags_name_the_task():
    assert parse() == (False, True, 0, 1)
    assert parse(*HOSTS, "--job_name=worker", "--ps_tasks=2") == (False, True, 0, 3)
    assert parse(*HOSTS, "--job_name=worker", "--task_index=2") == (False, False, 2, 3)
    assert parse(*HOSTS, "--job_name=ps") == (True, False, 0, 3)


def test_the_programs_own_flags_are_used():
    values = flags.FlagValues()
    flags.DEFINE_string("job_name", "my experiment", "", flag_values=values)
    flags.DEFINE_list("ps_hosts", [], "", flag_values=values)
    assert parse(values=values) == (False, True, 0, 1)
    assert parse(*HOSTS, "--job_name=ps", "--task_index=1", values=values) == (True, False, 1, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (HOSTS, "--job_name must be ps or worker"),
        ([*HOSTS, "--job_name=ps", "--task_index=2"], "--task_index=2 .* --ps_hosts lists 2"),
        ([*HOSTS, "--job_name=worker", "--task_index=-1"], "--task_index must be"),
        ([*HOSTS, "--job_name=worker", "--ps_tasks=3"], "--ps_tasks is 3"),
        ([HOSTS[0], "--job_name=ps"], "--worker_hosts is empty"),
        ([HOSTS[1], "--job_name=worker"], "--ps_hosts is empty"),
        ([HOSTS[0], "--worker_hosts=c", "--job_name=ps"], "--worker_hosts has 'c'"),
        ([HOSTS[0], "--worker_hosts=c:1,", "--job_name=ps"], "--worker_hosts has ''"),
        ([HOSTS[0], "--worker_hosts=c:70000", "--job_name=ps"], "--worker_hosts has 'c:70000'"),
        ([HOSTS[0], "--worker_hosts=a:1", "--job_name=ps"], "a:1, which is given to two"),
        (["--job_name=ps"], "--ps_hosts lists 0"),
        (["--task_index=1"], "--worker_hosts lists 0"),
        (["--task_timeout=0"], "--task_timeout must be"),
    ],
)
def test_a_bad_flag_is_named(arguments, message):
    with pytest.raises(HvpError, match=message):
        parse(*arguments)


def test_tf_config(monkeypatch):
    def with_config(kind, index, *arguments, **jobs):
        config = {"cluster": jobs, "task": {"type": kind, "index": index}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        return parse(*arguments)

    jobs = {"ps": ["a:1"], "worker": ["b:1", "c:1"]}
    assert with_config("worker", 0, **jobs) == (False, True, 0, 2)
    assert with_config("worker", 0, chief=["d:1"], **jobs) == (False, False, 1, 3)
    assert with_config("chief", 0, chief=["d:1"], **jobs) == (False, True, 0, 3)
    assert with_config("ps", 0, **jobs) == (True, False, 0, 2)
    assert with_config("ps", 0, *HOSTS, "--job_name=worker", **jobs) == (False, True, 0, 3)
    assert with_config("worker", 1, ps={"0": "a:1"}, worker={"1": "c:1", "0": "b:1"})[2:] == (1, 2)
    with pytest.raises(HvpError, match="tasks must be listed"):
        with_config("worker", 1, ps=["a:1"], worker={"1": "c:1"})
    for kind, index in (("sidecar", 0), ("worker", 2), ("chief", 0)):
        with pytest.raises(HvpError, match="TF_CONFIG's task"):
            with_config(kind, index, **jobs)
    with pytest.raises(HvpError, match='no "ps" job'):
        with_config("worker", 0, worker=jobs["worker"])
    for text in ("{", "[]", '{"cluster": {"ps": 3}}'):
        monkeypatch.setenv("TF_CONFIG", text)
        with pytest.raises(HvpError, match="TF_CONFIG must be JSON"):
            parse()
    monkeypatch.setenv("TF_CONFIG", "{}")
    assert parse() == (False, True, 0, 1)


@pytest.mark.parametrize("listed", [{}, {"evaluator": ["e:1"]}])
def test_an_evaluator_has_no_part_in_the_cluster(monkeypatch, listed):
    jobs = {"ps": ["a:1"], "worker": ["b:1", "c:1"], **listed}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "evaluator"}}))
    assert parse("--ps_tasks=1") == parse(*HOSTS, "--job_name=evaluator") == (False, False, 0, 1)
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "worker"}}))
    assert parse() == (False, True, 0, 2)


def slurm_variables(folder, nodes, each, node, place):
    """A step's, with a stand-in for the scontrol that TensorFlow 1.15 calls."""
    (folder / "scontrol").write_text("#!/bin/sh\n" + "".join(f"echo {name}\n" for name in nodes))
    (folder / "scontrol").chmod(0o700)
    values = {
        "STEP_NUM_TASKS": len(nodes) * each,
        "NTASKS": len(nodes) * each,
        "STEP_NODELIST": ",".join(nodes),
        "STEP_TASKS_PER_NODE": f"{each}(x{len(nodes)})",
        "NTASKS_PER_NODE": each,
        "PROCID": nodes.index(node) * each + place,
        "LOCALID": place,
    }
    found = {f"SLURM_{name}": str(value) for name, value in values.items()}
    return {**found, "SLURMD_NODENAME": node, "PATH": f"{folder}:{os.environ['PATH']}"}


def test_each_task_of_a_slurm_step_takes_its_own_address(monkeypatch, tmp_path):
    nodes, seen = ["node9", "node10"], set()
    for node, place in itertools.product(nodes, range(2)):
        for name, value in slurm_variables(tmp_path, nodes, 2, node, place).items():
            monkeypatch.setenv(name, value)
        values = flags.FlagValues()
        assert parse("--ps_tasks=1", "--slurm_port=5000", values=values)[3] == 3
        tasks = distributed.Cluster.from_flags(values)._tasks
        hosts = getattr(tasks, f"{tasks.job_name}_hosts")
        assert hosts[tasks.task_index] == f"{node}:{5000 + place}"
        seen.add(tasks.hosts)
    assert len(seen) == 1
    assert parse() == (False, True, 0, 1)
    with pytest.raises(HvpError, match="has 4 tasks"):
        parse("--ps_tasks=4")


@pytest.mark.parametrize("theirs", [["-v"], ["-vv"], ["-v", "high"], ["--verbosity=high"]])
def test_another_parsers_options_are_left_to_it(monkeypatch, theirs):
    values = flags.FlagValues()
    flags.DEFINE_integer(
        "verbosity", 0, "", flag_values=values, short_name="v", module_name="absl.logging"
    )
    flags.DEFINE_integer("rows", 0, "", flag_values=values)
    monkeypatch.setattr(sys, "argv", ["program", *theirs, *HOSTS, "--job_name=ps", "--rows=3"])
    assert distributed.Cluster.from_flags(values).is_server
    assert values.rows == 3


@pytest.mark.slow
def test_importing_defines_nothing_and_foreign_arguments_are_left_alone():
    program = (
        "import sys, hvp_tf; assert 'tensorflow' not in sys.modules\n"
        "from absl import flags; from hvp_tf import distributed\n"
        "assert 'ps_hosts' not in flags.FLAGS\n"
        "print(distributed.Cluster.from_flags().is_chief)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, "-f", "kernel.json", "-v"])
    assert output.strip() == b"True"
