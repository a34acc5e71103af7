"""Notes which of the engine's shortcuts a trial takes, and switches them off."""

import contextlib
import math
from unittest import mock

from hvp_tf import compat
from hvp_tf.autodiff import linear_map
from hvp_tf.compile.loops import compiling
from hvp_tf.compile.loops.cycle import Cycle
from hvp_tf.compile.loops.opening import Opener
from hvp_tf.compile.tuning.collapsing import Collapsing
from hvp_tf.compile.tuning.simplifying import Simplifying
from hvp_tf.compile.tuning.tiles import Tiling
from hvp_tf.runtime import joining, program

# A function that each shortcut calls, and whether its result and arguments show that it was taken.
_SIGNS = {
    "opened": (Cycle, "run", lambda *_: True),
    "compiled": (compat, "xla_call", lambda *_: True),
    "collapsed": (Collapsing, "compute", lambda *_: True),
    "simplified": (Simplifying, "compute", lambda *_: True),
    "tiled": (Tiling, "_parts", lambda *_: True),
    "pinned": (program, "changes_in", lambda found, *_: found.draws),
    "joined": (joining.Joiner, "__call__", lambda joined, _, feeds, *__: joined is not feeds),
}


@contextlib.contextmanager
def noted(taken):
    """Adds their names to the set."""

    def noting(name, function, shows):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            if shows(result, *arguments):
                taken.add(name)
            return result

        return call

    with contextlib.ExitStack() as stack:
        # These loops are too short to be compiled otherwise.
        stack.enter_context(mock.patch.object(compiling, "_LEAST_STEPS", 2))
        stack.enter_context(mock.patch.object(joining, "_PASSES", 4))
        for name, (owner, member, shows) in _SIGNS.items():
            call = noting(name, getattr(owner, member), shows)
            stack.enter_context(mock.patch.object(owner, member, call))
        yield


@contextlib.contextmanager
def plain_route():
    """No loop is opened or compiled, no product is tuned, and no batches are joined."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Opener, "__call__", side_effect=list))
        stack.enter_context(mock.patch.object(linear_map, "can_rewrite", return_value=False))
        stack.enter_context(mock.patch.object(joining, "_PASSES", math.inf))
        yield
