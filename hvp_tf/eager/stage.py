"""A private graph of some eager functions, in which each variable has a twin."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Callable, Container, Iterable, Iterator, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.eager.data import Form
from hvp_tf.errors import HvpError, InputError, UnsupportedOpError
from hvp_tf.graph.effects import written_by
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.walk import ancestors, bodies_of, descendants, nested_ops
from hvp_tf.rules.ops.sampling import is_draw, is_random
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake
from hvp_tf.runtime.feeds import Feed
from hvp_tf.runtime.params import FlatParams

# Keras adds 1 to a seed for each draw, so the seeds of two steps must lie far apart.
_SEED_STRIDE = 1_000_003
_CHANGES = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}


class Stage:
    """`results` has what each function gave for the placeholders `inputs`.

    The graph reaches no eager variable, so nothing that runs in it can change one.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        form: Form,
        layouts: Sequence[Layout],
        *,
        optimises: bool = False,
    ) -> None:
        self.form, graph = form, compat.scratch_function()
        self.results: dict[Any, Any] = {}
        # What its owner has built on it.
        self.made: Any = None
        traces = []
        with graph.as_default():
            self.inputs = tf.nest.map_structure(_placeholder, form, expand_composites=True)
            for function in functions:
                start = len(graph.get_operations())
                self.results[function] = _traced(function, self.inputs)
                traces.append(graph.get_operations()[start:])
        captures, watched = list(graph.captures), list(graph.variables)
        if {id(v.handle) for each in layouts for v in each}.isdisjoint(id(t) for t, _ in captures):
            raise InputError(
                "The function uses none of the variables. It must call the model itself: a tensor "
                "that was computed before is a constant."
            )
        compat.make_plain(graph)
        # By the id of the eager handle.
        self._twins: dict[int, tf.Variable] = {}
        # By a twin's op: the eager handle, the twin's initialiser, and its placeholder.
        self._variables: dict[tf.Operation, tuple[tf.Tensor, tf.Operation, tf.Tensor]] = {}
        # By the op that fills a lookup table's twin: the table's reader, and what that first gave.
        self._tables: dict[tf.Operation, tuple[Callable[[], Any], Any]] = {}
        with graph.as_default():
            for layout in layouts:
                for variable, name in zip(layout, layout.names):
                    self._twin(variable.handle, name, is_trainable=True)
            for variable in watched:
                self._twin(variable.handle, variable.name[:-2], is_trainable=variable.trainable)
            for outer, inner in captures:
                compat.reroute(inner, self._stand_in(outer, inner))
            trainable = {variable.handle.op for variable in tf.trainable_variables()}
            # Each twin that is written, with its last value if that is known.
            self._written: dict[tf.Operation, tf.Tensor | None] = {}
            for ops in reversed(traces):
                self._written.update(_follow_writes(ops, trainable))
        ends = [t for t in tf.nest.flatten(list(self.results.values())) if isinstance(t, tf.Tensor)]
        self._ops = ancestors([*ends, *(t for t in self._written.values() if t is not None)])
        self._seeds = [each for each in self._written if _is_seed(each, self._ops)]
        used = set(ancestors(ends))
        # What one call leaves for the next, as a stateful layer does.
        self.state = [each for each in self._written if each in used and each not in self._seeds]
        config = tf.ConfigProto()
        # Grappler takes a quarter of a first call, which only an optimizer's steps repay.
        config.graph_options.rewrite_options.disable_meta_optimizer = not optimises
        self.session = tf.Session(graph=graph, config=config)

    def twins(self, layout: Layout) -> FlatParams:
        return FlatParams([self._twins[id(variable.handle)] for variable in layout])

    def has_old_tables(self) -> bool:
        """Loading new contents would also change the operators that are bound here already."""
        pairs = (pair for read, first in self._tables.values() for pair in zip(read(), first))
        return not all(np.array_equal(now.numpy(), first.numpy()) for now, first in pairs)

    def load(self, *, draw: int = 0, shake: Shake = lambda feed: feed) -> None:
        """Copies the eager variables' present values. Each `draw` has its own seeds."""
        feed: Feed = {}
        for load, (read, _) in self._tables.items():
            feed.update(zip(load.inputs[1:], (each.numpy() for each in read())))
        for op, (handle, _, fed) in self._variables.items():
            feed[fed] = value = _value_of(handle).numpy()
            if draw and op in self._seeds:
                feed[fed] = (value + np.int64(draw * _SEED_STRIDE)).astype(value.dtype)
        loads = [*self._tables, *(load for _, load, _ in self._variables.values())]
        sessions.run(self.session, loads, shake(feed))

    @contextlib.contextmanager
    def putting_back(self, others: Iterable[tf.Tensor] = ()) -> Iterator[None]:
        """Undoes what an eager call of the functions writes, and any write to `others`, handles."""
        handles = [*(h for op, (h, *_) in self._variables.items() if op in self._written), *others]
        values = list(map(_value_of, handles))
        try:
            with compat.draws_apart():
                yield
        finally:
            for handle, value in zip(handles, values):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    @property
    def carries(self) -> bool:
        return bool(self.state or self._seeds)

    def carried(self, feeds: Iterable[Feed]) -> Iterator[Feed]:
        """For each batch, the state that a call on the one before would leave. It is a constant."""
        reads: dict[tf.Tensor, tf.Tensor] = {}
        lost = []
        for variable in (*self.state, *self._seeds):
            users = [op for op in self._ops if any(t.op is variable for t in op.inputs)]
            last = self._written[variable]
            if last is not None and all(op.type == "ReadVariableOp" for op in users):
                reads.update({op.outputs[0]: last for op in users})
            elif variable in self.state:
                lost.append(variable.name)
        state: Feed = {}
        for index, feed in enumerate(feeds):
            if index and lost:
                raise UnsupportedOpError(
                    f"The loss reads and writes the variable {lost[0]!r} in a way that cannot be "
                    "followed from one batch to the next. Pass one batch."
                )
            yield state
            values = sessions.run(self.session, [*reads.values()], {**feed, **state})
            state = dict(zip(reads, values))

    def _stand_in(self, outer: tf.Tensor, inner: tf.Tensor) -> tf.Tensor:
        if not compat.is_eager(outer) or outer.dtype == tf.variant:
            raise InputError(
                f"The function uses {outer!r}, which is a dataset or belongs to another graph. "
                "Compute it in the function, or pass it as a part of the batch."
            )
        if outer.dtype != tf.resource:
            return tf.constant(outer.numpy(), outer.dtype)
        if compat.held_by(outer):
            return self._twin(outer, "state", is_trainable=False).handle
        return self._table(outer, inner)

    def _twin(self, handle: tf.Tensor, name: str, *, is_trainable: bool) -> tf.Variable:
        if id(handle) not in self._twins:
            value = _placeholder(compat.held_by(handle))
            name = re.sub(r"[^\w./-]|^[^a-zA-Z\d]", "x", name, flags=re.A)
            twin = tf.Variable(value, is_trainable, name=name, use_resource=True, shape=value.shape)
            self._twins[id(handle)] = twin
            self._variables[twin.handle.op] = handle, twin.initializer, value
        return self._twins[id(handle)]

    def _table(self, handle: tf.Tensor, inner: tf.Tensor) -> tf.Tensor:
        """A table does not tell its dtypes, and an export with the wrong ones ends the process."""
        for op in _lookups(inner):
            keys, values = op.get_attr("Tin"), op.get_attr("Tout")
            export = tf.raw_ops.LookupTableExportV2
            read = functools.partial(export, table_handle=handle, Tkeys=keys, Tvalues=values)
            with compat.eager_mode():
                contents = read()
            if contents[1].shape.rank != 1:
                break
            twin = tf.raw_ops.MutableHashTableV2(key_dtype=keys, value_dtype=values)
            fed = tf.placeholder(keys), tf.placeholder(values)
            load = tf.raw_ops.LookupTableImportV2(table_handle=twin, keys=fed[0], values=fed[1])
            self._tables[load] = read, contents
            return twin
        raise UnsupportedOpError(
            "The function uses a resource that is neither a variable nor a lookup table, such as "
            "an iterator or a summary writer. Use it outside the function, and pass in the batch."
        )


def _lookups(table: tf.Tensor) -> Iterator[tf.Operation]:
    for op in table.consumers():
        if op.type == "LookupTableFindV2":
            yield op
        elif op.type == "Identity":
            yield from _lookups(op.outputs[0])
        for body in bodies_of(op):
            passed = list(op.inputs)[len(op.inputs) - len(body.inputs) :]
            for argument in (inner for t, inner in zip(passed, body.inputs) if t is table):
                yield from _lookups(argument)


def _value_of(handle: tf.Tensor) -> tf.Tensor:
    spec: Any = compat.held_by(handle)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)


def _placeholder(spec: tf.TensorSpec | None) -> Any:
    return None if spec is None else tf.placeholder(spec.dtype, spec.shape, name="batch")


def _traced(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    def own(value: Any) -> Any:
        value = value.value if compat.is_keras_variable(value) else value
        return tf.identity(value) if isinstance(value, compat.Variable) else value

    try:
        return tf.nest.map_structure(own, function(*inputs))
    except HvpError:
        raise
    except Exception as error:  # The user's code may raise anything.
        shapes = tf.nest.map_structure(lambda t: t if t is None else str(t.shape), inputs)
        raise InputError(
            f"The function fails on a batch with the shapes {shapes}. {type(error).__name__}: "
            f"{str(error).strip()}\nIt gets the members of a tuple as its arguments, and is traced "
            "as by tf.function, with the number of rows left open: write tf.shape(x)[0] for that."
        ) from error


def _follow_writes(
    ops: Sequence[tf.Operation], trainable: Container[tf.Operation]
) -> dict[tf.Operation, tf.Tensor | None]:
    """Writes never run. So a later read, as by a second call of a dropout layer, gets the value.

    Where that is not known, the read waits for the write, and a replay refuses it. Returns each
    variable that is written, with its last value if that is known.
    """
    last: dict[tf.Operation, tf.Operation] = {}
    values: dict[tf.Operation, tf.Tensor] = {}
    generators: dict[tf.Operation, None] = {}
    for op in ops:
        variables = [tensor.op for tensor in op.inputs if tensor.op in last]
        if op.type == "ReadVariableOp" and op.inputs[0].op in values:
            compat.reroute(op.outputs[0], values[op.inputs[0].op])
            continue
        for variable in variables:
            compat.make_wait(op, last[variable])
        handles = [tensor.op for tensor in op.inputs if tensor.op.type == "VarHandleOp"]
        if handles and any(map(_advances_generator, nested_ops([op]))):
            generators.update({each: None for each in handles if each not in trainable})
        for handle in written_by(op):
            variable, value = handle.op, None
            if op.type == "AssignVariableOp":
                value = op.inputs[1]
            elif op.type in _CHANGES and (variable in values or variable not in last):
                start = values.get(variable)
                if start is None:
                    start = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.inputs[1].dtype)
                value = _CHANGES[op.type](start, op.inputs[1])
            last[variable] = op
            values.pop(variable, None)
            if value is not None and variable not in trainable:
                values[variable] = tf.stop_gradient(value)
    return {**generators, **{variable: values.get(variable) for variable in last}}


def _is_seed(variable: tf.Operation, ops: Sequence[tf.Operation]) -> bool:
    """Whether a variable that is written is the state of a random generator among `ops`."""
    shape = tf.TensorShape(variable.get_attr("shape"))
    if not (variable.get_attr("dtype").is_integer and shape.num_elements() in (2, 3)):
        return False
    return any(map(is_draw, nested_ops(descendants([variable], ops))))


def _advances_generator(op: tf.Operation) -> bool:
    return is_random(op) and any(tensor.dtype == tf.resource for tensor in op.inputs)
