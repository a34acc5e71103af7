"""What both TRPO examples share: the flags, the networks and the parts of an iteration."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from environments import make_environments
from networks import Policy, ValueFunction
from rollouts import Batch

import hvp_tf

flags.DEFINE_string("env", "CartPole-v1", "The Gymnasium task.")
flags.DEFINE_enum("policy", "mlp", ["mlp", "gru"], "With gru, CartPole's velocities are hidden.")
flags.DEFINE_integer("iterations", 40, "The iteration to stop at.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the weights, actions and environments.", lower_bound=0)
flags.DEFINE_integer("num_envs", 16, "Environments, over all the workers.", lower_bound=1)
flags.DEFINE_integer("steps", 500, "Steps of each environment an iteration.", lower_bound=1)
flags.DEFINE_float("max_kl", 0.01, "The bound on each step's mean KL.", lower_bound=0)
flags.DEFINE_float("damping", 0.01, "Added to the Fisher matrix.", lower_bound=0)
flags.DEFINE_enum("preconditioner", "none", ["none", "kfac"], "With kfac, 2 iterations, not 10.")
flags.DEFINE_string("out_dir", None, "For the checkpoint, events and curve. [runs/ENV-POLICY-SEED]")
flags.DEFINE_string("metrics", None, "A file for one JSON line an iteration.")
FLAGS = flags.FLAGS


def check_arguments(arguments: Sequence[str]) -> None:
    if arguments[1:]:
        raise app.UsageError(f"Unexpected arguments {arguments[1:]}. Options look like --env=NAME.")


def out_dir(suffix: str = "") -> str:
    return FLAGS.out_dir or f"runs/{FLAGS.env}-{FLAGS.policy}-{FLAGS.seed}{suffix}"


def environments(count: int) -> Any:
    return make_environments(FLAGS.env, count, hide_velocities=FLAGS.policy == "gru")


def make_policy(envs: Any) -> Policy:
    spaces = envs.single_observation_space, envs.single_action_space
    return Policy(*spaces, recurrent=FLAGS.policy == "gru")


class Agent:
    def __init__(self, envs: Any) -> None:
        self.policy = policy = make_policy(envs)
        self.value = ValueFunction(policy)

        # The old policy is the present one, held still: the line search leaves it where it was.
        new, old = policy.distribution, policy.distribution.stopped()
        self._advantages = tf.placeholder(tf.float32, [None, None], name="advantages")
        ratio = tf.exp(new.log_probability(policy.actions) - old.log_probability(policy.actions))
        self.trust_region = hvp_tf.TrustRegion(
            loss=-tf.reduce_mean(ratio * self._advantages),
            constraint=tf.reduce_mean(old.kl(new)),
            params=policy.variables,
            max_constraint=FLAGS.max_kl,
            damping=FLAGS.damping,
            **(
                {"preconditioner": "kfac", "cg_iterations": 2}
                if FLAGS.preconditioner == "kfac"
                else {}
            ),
        )
        self._task = tf.constant(FLAGS.env)

    def judge(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each step's advantage, and its return."""
        values = self.value.predict(batch.features)
        advantages = batch.advantages(values, discount=0.99, smoothing=0.95)
        return advantages, advantages + values[:-1]

    def improve_policy(self, batch: Batch, advantages: np.ndarray) -> hvp_tf.StepReport:
        feed = {
            self.policy.observations: batch.observations,
            self.policy.starts: batch.starts,
            self.policy.actions: batch.actions,
            self.policy.memory: batch.first_memory,
            self._advantages: advantages,
        }
        # The leading axis is time, so a worker's share of the rows must be given.
        return self.trust_region.step(hvp_tf.Batches([feed], weights=[advantages.size]))

    def improve_estimates(
        self, batch: Batch, returns: np.ndarray, team: Any, random: np.random.RandomState
    ) -> None:
        """`team` has `mean`, `run_once`, and the number of workers as its `size`."""
        total = FLAGS.num_envs * FLAGS.steps
        self.value.fit(batch.features[:-1], returns, total, team, random)
        self.policy.normalizer.update(batch.observations, total, team)

    def export(self, path: str) -> None:
        """The likeliest actions for raw observations, laid out [step, environment, ...]."""
        policy = self.policy
        inputs = {"observations": policy.observations}
        outputs = {"actions": policy.likeliest, "env": self._task}
        if FLAGS.policy == "gru":
            inputs.update(starts=policy.starts, memory=policy.memory)
            outputs["next_memory"] = policy.next_memory
        samples = {
            name: np.full([size or 2 for size in tensor.shape.as_list()], 0.5)
            for name, tensor in inputs.items()
        }
        hvp_tf.export.save(path, inputs, outputs, samples=samples)
        print(f"The policy is in {path}, for examples/play.py.")
