"""TRPO on a parameter-server cluster, with the flags of trpo.py.

    hvp-tf launch --worker_tasks=2 examples/distributed_trpo.py -- --iterations=20

Each worker plays its share of the environments with a local copy of the policy. The policy takes
the step that one process would take on all their rows. The baseline descends along the workers'
mean gradient, which the chief applies in `run_once`.
"""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app
from agent import FLAGS, Agent, check_arguments, environments, make_policy, out_dir
from progress import Progress
from rollouts import Rollouts

import hvp_tf
from hvp_tf import distributed

distributed.define_flags()


def train(cluster: distributed.Cluster) -> None:
    share = len(range(cluster.task_index, FLAGS.num_envs, cluster.num_workers))
    envs = environments(share)
    with cluster.shared():
        global_step = tf.train.get_or_create_global_step()
        shared = Agent(envs)
        progress = Progress(out_dir("-cluster"), FLAGS.metrics)
    with cluster.local(), tf.variable_scope("local"):
        mine = make_policy(envs)
    pairs = zip(*([*each.variables, *each.normalizer.variables] for each in (mine, shared.policy)))
    pull = tf.group([copy.assign(original) for copy, original in pairs])
    shared.trust_region.build()  # The session finalises the graph.

    def iterate(_: int) -> None:
        mean = functools.partial(session.mean, weight=share)
        session.run(pull)
        batch = rollouts.collect(FLAGS.steps)
        advantages, returns = shared.judge(batch)
        centred = advantages - mean(advantages.mean())
        report = shared.improve_policy(batch, centred / (np.sqrt(mean(np.mean(centred**2))) + 1e-8))
        team = types.SimpleNamespace(mean=mean, run_once=session.run_once, size=cluster.num_workers)
        shared.improve_estimates(batch, returns, team, rollouts.random)
        mean_return = mean(batch.mean_return)
        if cluster.is_chief:
            progress.record(mean_return, report)

    session = cluster.session(checkpoint_dir=out_dir("-cluster"), save_seconds=0)
    with session, session.as_default():
        seeds = [FLAGS.seed, session.run(global_step), cluster.task_index]
        rollouts = Rollouts(envs, mine, np.random.RandomState(seeds))
        with progress.until(FLAGS.iterations) if cluster.is_chief else contextlib.nullcontext():
            session.repeat(iterate, until=FLAGS.iterations)
        if cluster.is_chief:
            shared.export(f"{out_dir('-cluster')}/policy.pb")
    envs.close()


def main(arguments: Sequence[str]) -> None:
    check_arguments(arguments)
    try:
        cluster = distributed.Cluster.from_flags()
        if FLAGS.num_envs < cluster.num_workers:
            raise app.UsageError("--num_envs must give each worker an environment.")
        if cluster.is_server:
            return cluster.serve()
        with tf.Graph().as_default():
            tf.set_random_seed(FLAGS.seed)
            train(cluster)
    except hvp_tf.HvpError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    app.run(main)
