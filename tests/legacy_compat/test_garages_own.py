"""garage's own tests of its optimizer, unchanged, with our module in place of garage's."""

import contextlib
import importlib.util
import sys
import types
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

from benchmarks import garage_peer
from legacy_compat import garage

if not garage_peer.SOURCE.exists():
    pytest.skip(garage_peer.MISSING, allow_module_level=True)


class _GraphTestCase:
    """The part of garage's fixture that needs none of its other dependencies."""

    def setup_method(self):
        self._scopes = contextlib.ExitStack()
        self._scopes.enter_context(tf.Graph().as_default())
        self.sess = self._scopes.enter_context(tf.Session())

    def teardown_method(self):
        self._scopes.close()


def _load_tests():
    path = garage_peer.SOURCE / "tests/garage/tf/optimizers/test_conjugate_gradient_optimizer.py"
    with garage_peer.importable() as packages:
        packages["garage.tf.models"].Module = importlib.import_module(
            "garage.tf.models.module"
        ).Module
        stand_ins = {
            garage_peer.OPTIMIZERS: garage,
            "garage.tf.policies": types.SimpleNamespace(Policy=type("Policy", (), {})),
            "tests.fixtures": types.SimpleNamespace(TfGraphTestCase=_GraphTestCase),
        }
        with mock.patch.dict(sys.modules, stand_ins):
            spec = importlib.util.spec_from_file_location("garages_tests", path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    assert module.ConjugateGradientOptimizer is garage.ConjugateGradientOptimizer
    return {name: value for name, value in vars(module).items() if name.startswith("Test")}


globals().update(_load_tests())
