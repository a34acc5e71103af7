"""TRPO on a Gymnasium task. Run it again with the same --out_dir to resume."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from networks import Policy, ValueFunction
from progress import Progress
from rollouts import Rollouts, make_environments

import hvp_tf

flags.DEFINE_string("env", "CartPole-v1", "The Gymnasium task.")
flags.DEFINE_enum("policy", "mlp", ["mlp", "gru"], "With gru, CartPole's velocities are hidden.")
flags.DEFINE_integer("iterations", 40, "The iteration to stop at.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the weights, actions and environments.", lower_bound=0)
flags.DEFINE_integer("num_envs", 16, "Environments stepped together.", lower_bound=1)
flags.DEFINE_integer("steps", 500, "Steps of each environment an iteration.", lower_bound=1)
flags.DEFINE_float("max_kl", 0.01, "The bound on each step's mean KL.", lower_bound=0)
flags.DEFINE_string("out_dir", None, "For the checkpoint, events and curve. [runs/ENV-POLICY-SEED]")
flags.DEFINE_string("metrics", None, "A file for one JSON line an iteration.")
FLAGS = flags.FLAGS


def train(session: tf.Session) -> None:
    recurrent = FLAGS.policy == "gru"
    envs = make_environments(FLAGS.env, FLAGS.num_envs, hide_velocities=recurrent)
    policy = Policy(envs.single_observation_space, envs.single_action_space, recurrent=recurrent)
    value = ValueFunction(policy)

    # The old policy is the present one, held still: the line search leaves it where it was.
    new, old = policy.distribution, policy.distribution.stopped()
    advantages = tf.placeholder(tf.float32, [None, None], name="advantages")
    ratio = tf.exp(new.log_probability(policy.actions) - old.log_probability(policy.actions))
    trust_region = hvp_tf.TrustRegion(
        loss=-tf.reduce_mean(ratio * advantages),
        constraint=tf.reduce_mean(old.kl(new)),
        params=tf.trainable_variables("policy"),
        max_constraint=FLAGS.max_kl,
    )

    out_dir = FLAGS.out_dir or f"runs/{FLAGS.env}-{FLAGS.policy}-{FLAGS.seed}"
    progress = Progress(session, out_dir, FLAGS.metrics)  # Restores the checkpoint, if any.
    hvp_tf.initialize_uninitialized()
    rollouts = Rollouts(envs, policy, np.random.RandomState([FLAGS.seed, progress.iteration]))

    for _ in progress.until(FLAGS.iterations):
        batch = rollouts.collect(FLAGS.steps)
        values = value.predict(batch.features)
        estimates = batch.advantages(values, discount=0.99, smoothing=0.95)
        standardised = (estimates - estimates.mean()) / (estimates.std() + 1e-8)

        report = trust_region.step({**batch.feed, advantages: standardised})

        value.fit(batch.features[:-1], estimates + values[:-1], rollouts.random)
        policy.normalizer.update(batch.feed[policy.observations])
        progress.record(
            mean_return=batch.mean_return, kl=report.constraint, step=report.reason.name
        )
    envs.close()


def main(arguments: Sequence[str]) -> None:
    if arguments[1:]:
        raise app.UsageError(f"Unexpected arguments {arguments[1:]}. Options look like --env=NAME.")
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(FLAGS.seed)
        train(session)


if __name__ == "__main__":
    app.run(main)
