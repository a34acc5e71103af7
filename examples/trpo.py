"""TRPO on a Gymnasium task. Run it again with the same --out_dir to resume."""

from __future__ import annotations

import os
from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app
from agent import FLAGS, Agent, check_arguments, environments, out_dir
from networks import Alone
from progress import Progress
from rollouts import Rollouts

import hvp_tf


def restore(session: tf.Session, saver: tf.train.Saver) -> None:
    state = tf.train.get_checkpoint_state(out_dir())
    if state:
        # By their names alone: absolute paths in a copied folder would lead to the original.
        kept = [
            os.path.join(out_dir(), os.path.basename(p)) for p in state.all_model_checkpoint_paths
        ]
        checkpoint = os.path.join(out_dir(), os.path.basename(state.model_checkpoint_path))
        wanted = {variable.op.name: variable.shape.as_list() for variable in tf.global_variables()}
        if dict(tf.train.list_variables(checkpoint)) != wanted:
            raise app.UsageError(
                f"{checkpoint} is of another task or policy. Choose another --out_dir."
            )
        saver.restore(session, checkpoint)
        saver.recover_last_checkpoints(kept)


def train(session: tf.Session) -> None:
    envs = environments(FLAGS.num_envs)
    agent = Agent(envs)
    progress = Progress(out_dir(), FLAGS.metrics)
    saver = tf.train.Saver(max_to_keep=2, save_relative_paths=True)
    restore(session, saver)
    hvp_tf.initialize_uninitialized()

    with progress.until(FLAGS.iterations) as done:
        saver.export_meta_graph(f"{out_dir()}/graph.meta")  # One graph for all the checkpoints.
        rollouts = Rollouts(envs, agent.policy, np.random.RandomState([FLAGS.seed, done]))
        for iteration in range(done, FLAGS.iterations):
            batch = rollouts.collect(FLAGS.steps)
            advantages, returns = agent.judge(batch)
            standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            report = agent.improve_policy(batch, standardised)
            agent.improve_estimates(batch, returns, Alone(), rollouts.random)
            progress.record(batch.mean_return, report)
            saver.save(session, f"{out_dir()}/model", iteration + 1, write_meta_graph=False)
    agent.export(f"{out_dir()}/policy.pb")
    envs.close()


def main(arguments: Sequence[str]) -> None:
    check_arguments(arguments)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(FLAGS.seed)
        train(session)


if __name__ == "__main__":
    app.run(main)
