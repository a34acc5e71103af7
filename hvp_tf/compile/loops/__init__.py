"""Differentiates a recurrent network as if it had no loop.

Where a loop's body keeps a batch's rows apart, all its steps can be taken as one batch of
steps × rows. `opening.py` finds the loops, and `steps.py` copies a body so, with a placeholder for
each step's previous state. `ties.py` records what such placeholders stand for, and carries that
through derivatives. `closing.py` then puts back in a loop only the ops that lead from one step to
the next. `cycle.py` builds such a loop, and `compiling.py` has XLA compile it where that pays.
"""
