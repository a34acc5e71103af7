"""Every difference between TensorFlow versions, and every private TensorFlow name."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import random
import re
import threading
import traceback
import types
import uuid
import weakref
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence, TypeVar

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, function_def_to_graph, kernels, ops
from tensorflow.python.ops import (
    cond_v2,
    control_flow_ops,
    custom_gradient,
    list_ops,
    variables,
    while_v2,
)

try:
    from tensorflow.python.ops.handle_data_util import copy_handle_data
except ImportError:  # 1.15
    copy_handle_data = custom_gradient.copy_handle_data

try:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled
except ImportError:  # 1.15
    from tensorflow.python.framework.test_util import IsMklEnabled

try:
    from tensorflow.python.framework import stack
except ImportError:  # 1.15
    stack = ops

__all__ = ["list_ops", "tf"]

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
IS_TF1 = RELEASE < (2, 0)
HAS_KERAS_APART = RELEASE >= (2, 6)

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")

_GRADIENT_OVERRIDE = "_gradient_op_type"
# These speak of the original's neighbours and shapes, not of what it computes.
_NOT_COPIED = ("_class", "_output_shapes")

# On TensorFlow 2, `tf.compat.v1.Variable` is a subclass that most variables do not belong to.
Variable = variables.Variable

eager_mode = context.eager_mode
is_eager_outside_functions = ops.executing_eagerly_outside_functions
functional_cond = cond_v2.cond_v2
functional_case = cond_v2.indexed_case
functional_while = while_v2.while_loop


def uses_onednn() -> bool:
    """Whether oneDNN's float32 kernels replace TensorFlow's own in this process."""
    return bool(IsMklEnabled())


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor or a variable, as against an array or a number."""
    return isinstance(value, (tf.Tensor, Variable, tf.IndexedSlices))


def is_eager(value: Any) -> bool:
    """Whether it is a tensor or a variable that has a value, and lies in no graph."""
    if isinstance(value, Variable):
        value = variable_source(value)
    elif isinstance(value, tf.IndexedSlices):
        value = value.values
    return isinstance(value, ops.EagerTensor)


def is_symbolic(value: Any) -> bool:
    return is_tensor(value) and not is_eager(value)


def is_keras_variable(value: Any) -> bool:
    """Whether `value` is a Keras 3 variable, which wraps one of TensorFlow's."""
    return isinstance(getattr(value, "value", None), Variable)


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Its `__dict__`. With a recent wrapt, an older TensorFlow's tracked dicts raise for that."""
    try:
        return getattr(value, "__dict__", {})
    except TypeError:
        return {}


def keras_layers(model: Any) -> list[Any]:
    """At any depth."""
    return list(model._flatten_layers())


def compiled_losses(model: Any) -> dict[str, Any]:
    """The arguments of `compile` that make up the model's loss."""
    own = vars(model).get("_compile_loss") or vars(model).get("compiled_loss")
    return {"loss": model.loss, "loss_weights": own._user_loss_weights} if own else {}


def class_weigher(adapters: Any, class_weight: Any) -> Callable[..., Any]:
    """tf-keras's function from a batch to the same with weights."""
    return adapters._make_class_weight_map_fn(class_weight)


def repeats_for_ever(dataset: Any) -> bool:
    """`cardinality` says "unknown" as soon as a filter follows the repeat."""
    size, kind = dataset.cardinality(), type(dataset).__name__
    if size != -2 or any(
        name in kind for name in ("Take", "Directed", "IgnoreErrors", "Generator")
    ):
        return bool(size == -1)
    sources = [repeats_for_ever(source) for source in dataset._inputs()]
    return bool(sources) and (all(sources) if "Zip" in kind else any(sources))


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves any strategy's scope, in this thread, so that variables and losses are plain ones."""
    graph = tf.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


@contextlib.contextmanager
def draws_apart() -> Iterator[None]:
    """Eager draws in here leave the sequence that follows from `set_seed` where it was."""
    eager = context.context()
    before = getattr(eager, "_rng", None)
    eager._rng = random.Random(0)
    try:
        yield
    finally:
        eager._rng = before


def variable_parts(variable: Any) -> list[Any]:
    """The plain variables behind a partitioned or Keras 3 variable; anything else as it is."""
    if isinstance(variable, variables.PartitionedVariable):
        return list(variable)
    return [variable.value if is_keras_variable(variable) else variable]


def variable_source(variable: tf.Variable) -> tf.Tensor:
    """The tensor through which ops reach a variable: its handle, or its reference."""
    return variable.handle if hasattr(variable, "handle") else variable.op.outputs[0]


def held_by(handle: tf.Tensor) -> tf.TensorSpec | None:
    """What the variable with this eager handle holds. None for another resource, or a tensor."""
    data = handle._handle_data if handle.dtype == tf.resource else None
    contents = list(data.shape_and_type) if data else []
    return tf.TensorSpec(contents[0].shape, contents[0].dtype) if len(contents) == 1 else None


def variable_from_proto(proto: Any) -> tf.Variable:
    """A variable of either kind, over ops that are in the default graph."""
    return ops.get_from_proto_function(tf.GraphKeys.GLOBAL_VARIABLES)(proto)


def is_ref(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype._is_ref_dtype)


def is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def.is_stateful)


def enclosing_graphs(graph: tf.Graph) -> list[tf.Graph]:
    """`graph`, then each graph in which it is being traced as a function."""
    graphs = [graph]
    while graphs[-1].building_function and hasattr(graphs[-1], "outer_graph"):
        graphs.append(graphs[-1].outer_graph)
    return graphs


def captured(placeholder: tf.Tensor) -> tf.Tensor | None:
    """The outer tensor for which a function that is being traced has made `placeholder`."""
    pairs = getattr(placeholder.graph, "captures", ())
    return next((outer for outer, inner in pairs if inner is placeholder), None)


def in_control_flow() -> bool:
    """Whether new ops go into a loop, a branch or a function."""
    graph = tf.get_default_graph()
    return graph.building_function or graph._get_control_flow_context() is not None


def light_while(proceed: Any, advance: Any, start: list[Any], at_once: int = 1) -> list[Any]:
    """A v1 loop, except inside a function, whichever kind the user has chosen for theirs.

    A v2 loop passes every tensor that it reads through three ops in each iteration.
    """
    if tf.get_default_graph().building_function:
        options = {"parallel_iterations": at_once, "return_same_structure": True}
        return tf.while_loop(proceed, advance, start, **options)
    with tf.name_scope("while"):
        loop = control_flow_ops.WhileContext(parallel_iterations=at_once)
        if loop.outer_context is None:
            tf.add_to_collection(tf.GraphKeys.WHILE_CONTEXT, loop)
        return loop.BuildLoop(proceed, advance, start, None, True)


def light_cond(
    is_true: tf.Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
) -> _Result:
    """A v1 branch, in which a v1 loop can lie."""
    graph = tf.get_default_graph()
    if graph.building_function:
        return tf.cond(is_true, if_true, if_false, strict=True)
    with tf.name_scope("cond"):
        pivots = [tf.identity(side) for side in tf.raw_ops.Switch(data=is_true, pred=is_true)]
        predicate, sides = tf.identity(is_true), []
        for op in (predicate.op, pivots[0].op.inputs[0].op, *(pivot.op for pivot in pivots)):
            graph.prevent_fetching(op)
        for side, build in enumerate((if_false, if_true)):
            branch = control_flow_ops.CondContext(predicate, pivots[side], side)
            branch.Enter()
            try:
                structure, results = branch.BuildCondBranch(build)
                branch.ExitResult(results)
            finally:
                branch.Exit()
            if branch.outer_context is None:
                tf.add_to_collection(tf.GraphKeys.COND_CONTEXT, branch)
            sides.append(tf.nest.flatten(results))
        merged = [tf.raw_ops.Merge(inputs=list(pair))[0] for pair in zip(*sides)]
    return tf.nest.pack_sequence_as(structure, merged)


def note_session(graph: tf.Graph, session: Any) -> None:
    """What is built in `graph` from now on suits the devices of `session`."""
    if _gpus():
        graph._hvp_tf_hides_gpus = _session_hides_gpus(session)


def _session_hides_gpus(session: Any) -> bool | None:
    inner = session._tf_sess() if hasattr(session, "_tf_sess") else session
    config = getattr(inner, "_config", None)
    return None if config is None else config.device_count.get("GPU") == 0


def _gpus() -> list[Any]:
    return tf.config.experimental.list_physical_devices("GPU")


def hides_gpus(graph: tf.Graph) -> bool:
    """Whether there are GPUs, but not for the graph's session, or else not for this process."""
    if not _gpus():
        return False
    graphs, default = enclosing_graphs(graph), tf.get_default_session()
    known = [getattr(each, "_hvp_tf_hides_gpus", None) for each in graphs]
    known.append(
        _session_hides_gpus(default) if getattr(default, "graph", None) in graphs else None
    )
    known.append(not tf.config.experimental.get_visible_devices("GPU"))
    return next(each for each in known if each is not None)


def has_gpu() -> bool:
    """For the default graph."""
    return bool(_gpus()) and not hides_gpus(tf.get_default_graph())


def uses_tf32() -> bool:
    config = tf.config.experimental
    if not getattr(config, "tensor_float_32_execution_enabled", bool)():
        return False
    details = map(config.get_device_details, _gpus())
    return any(each.get("compute_capability", ()) >= (8, 0) for each in details)


def has_xla() -> bool:
    return bool(cpu_kernels("XlaLaunch"))


def xla_while(proceed: Any, advance: Any, start: list[Any]) -> list[Any]:
    """A loop in an `xla_call`, whose body may use the call's settings as shapes."""
    results = functional_while(proceed, advance, start, return_same_structure=True)
    for op in tf.get_default_graph().get_operations():
        if op.type.endswith("While"):
            op._set_attr("_xla_propagate_compile_time_consts", tf.AttrValue(b=True))
    return results


def xla_call(
    function: Callable[..., list[tf.Tensor]], inputs: Sequence[tf.Tensor], settings: Sequence[int]
) -> list[tf.Tensor]:
    """`function(*inputs)`, compiled for their shapes, and for the values of those at `settings`."""
    order = [*settings, *(index for index in range(len(inputs)) if index not in settings)]
    moved = [inputs[index] for index in order]

    def in_order(*arguments: tf.Tensor) -> list[tf.Tensor]:
        return function(*(arguments[order.index(index)] for index in range(len(order))))

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in moved]
    traced = tf.wrap_function(in_order, specs)  # 1.15's tf.function would import all of contrib.
    graph, count = tf.get_default_graph(), len(settings)
    traced.add_to_graph(graph)
    tensors = {"Tconstants": moved[:count], "Targs": moved[count:], "Tresults": traced.outputs}
    attrs = {
        name: tf.AttrValue(list={"type": [t.dtype.base_dtype.as_datatype_enum for t in each]})
        for name, each in tensors.items()
    }
    attrs.update(Nresources=tf.AttrValue(i=0), function=tf.AttrValue(func={"name": traced.name}))
    op = graph._create_op_internal("XlaLaunch", moved, attrs=attrs)
    for result, like in zip(op.outputs, traced.outputs):
        result.set_shape(like.shape)
    return list(op.outputs)


class _FinalForOthers:
    """A graph's "finalized" flag, which is false for the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread


@contextlib.contextmanager
def reopened(graph: tf.Graph) -> Iterator[None]:
    """Lets this thread add to a finalised graph. No session sees the new ops half made."""
    before = graph._finalized
    graph._finalized = before and _FinalForOthers()
    try:
        with graph._mutation_lock() if before else contextlib.nullcontext():
            yield
    finally:
        if before:
            graph._finalized = before


def is_newer(op: tf.Operation, version: int) -> bool:
    """Whether `op` was added to the default graph after that had this `version`."""
    return bool(op._id > version and op.graph is tf.get_default_graph())


def is_in_context(op: tf.Operation) -> bool:
    """Whether it lies in a v1 loop or branch."""
    return op._get_control_flow_context() is not None


def loop_passes_gradients(merge: tf.Operation) -> bool:
    """False for a v1 loop that was made with `back_prop=False`."""
    return bool(getattr(merge._get_control_flow_context(), "back_prop", True))


def creation_stack(op: tf.Operation) -> list[tuple[str, int, str]]:
    """The file, line and function of each call that led to `op`, outermost first."""
    return [(frame[0], frame[1], frame[2]) for frame in op.traceback or ()]


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Has the ops that read `old` read `new`. No session may have seen them."""
    for op in old.consumers():
        for index in [i for i, tensor in enumerate(op.inputs) if tensor is old]:
            op._update_input(index, new)


def make_wait(op: tf.Operation, other: tf.Operation) -> None:
    op._add_control_input(other)


def create_like(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    *,
    name: str,
    keep_gradient: bool = False,
    changes: Mapping[str, tf.AttrValue] | None = None,
) -> tf.Operation:
    """An op of the same type, attributes and device in the default graph."""
    graph = tf.get_default_graph()
    dropped = _NOT_COPIED if keep_gradient else (*_NOT_COPIED, _GRADIENT_OVERRIDE)
    attrs = {key: value for key, value in op.node_def.attr.items() if key not in dropped}
    attrs.update(changes or {})
    dtypes = None if changes else [output.dtype for output in op.outputs]
    if op.type.endswith("While") and graph._get_control_flow_context() is not None:
        # After a v1 loop's last turn, its fixed inputs alone would start this one, and hang it.
        inputs = list(map(tf.identity, inputs))
    # The public method spends as long on its arguments as on the op.
    create = graph.create_op if graph.building_function else graph._create_op_internal
    twin = create(op.type, list(inputs), dtypes, name=name, attrs=attrs, op_def=op.op_def)
    # An op that was only put beside a variable would draw the local copy back to the server.
    if op.device and not is_colocated(op):
        set_device(twin, op.device)
    for original, output in zip(op.outputs, twin.outputs):
        if output.dtype == tf.variant and function_names(op):
            copy_handle_data(original, output)
    return twin


def text_attribute(op: tf.Operation, name: str) -> str | None:
    try:
        return op.get_attr(name).decode()
    except ValueError:
        return None


def set_text_attribute(op: tf.Operation, name: str, text: str) -> None:
    op._set_attr(name, tf.AttrValue(s=text.encode()))


@functools.lru_cache(maxsize=None)
def cpu_kernels(op_type: str) -> list[dict[str, set[int]]]:
    """For each of the op's kernels, the dtypes that it allows for the attributes that it limits."""
    return [
        {each.name: set(each.allowed_values.list.type) for each in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type == "CPU" and not kernel.label
    ]


@functools.lru_cache(maxsize=None)
def is_installed(op_type: str) -> bool:
    graph = tf.Graph()
    try:
        return bool((getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type))
    except (tf.errors.OpError, RuntimeError):
        return False


def function_library(graph: tf.Graph, *, shapes: bool) -> Any:
    """The definitions of its functions. The whole graph may be too large to write out."""
    scratch = tf.Graph()
    for function in list(graph._functions.values()):
        scratch._add_function(function)
    return scratch.as_graph_def(add_shapes=shapes).library


def is_colocated(op: tf.Operation) -> bool:
    return bool(op.colocation_groups() != [f"loc:@{op.name}".encode()])


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


def default_session(session: Any) -> ContextManager[Any]:
    """Makes any object with a `run` method the default session."""
    return stack.default_session(session)


def is_local(session: tf.Session) -> bool:
    """Whether the session is open, and runs its graph in this process."""
    return not (session.sess_str or session._closed)


def prepare_run(
    session: tf.Session, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
) -> Callable[[tf.Session, Sequence[Any]], Sequence[Any]]:
    """A function of that session and the feeds' values. It does not keep the session alive."""
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
    made = session._do_call(session._make_callable_from_options, options)
    call, handle, made._handle = type(made).__call__, made._handle, None

    def run(session: tf.Session, values: Sequence[Any]) -> Sequence[Any]:
        owner = types.SimpleNamespace(_session=session, _handle=handle)
        return session._do_call(call, owner, *values)  # Its errors say where the op was made.

    return run


def past_hooks(monitored: Any, call: Callable[[tf.Session], _Result]) -> _Result:
    """Calls `call` on the session inside a monitored one, and again after each recovery."""
    # The step context itself would go on offering the session that was lost.
    return monitored.run_step_fn(lambda step_context: call(monitored._tf_sess()))


def checkpoint_entry(variable: tf.Variable) -> tuple[str, list[int]]:
    """The name and shape under which a Saver stores a variable, or the whole that it is part of."""
    part = variable._save_slice_info
    if part:
        return part.full_name, list(part.full_shape)
    return variable.op.name, variable.shape.as_list()


def rate_attribute(optimizer: tf.train.Optimizer) -> str | None:
    return next((name for name in ("_learning_rate", "_lr") if hasattr(optimizer, name)), None)


def with_rate(optimizer: tf.train.Optimizer, rate: tf.Tensor) -> tf.train.Optimizer:
    """An optimizer that shares this one's slots, and has another learning rate."""
    twin = copy.copy(optimizer)
    setattr(twin, str(rate_attribute(optimizer)), rate)
    return twin


def number_slot(optimizer: Any, variable: tf.Variable, name: str, shape: Any) -> tf.Variable:
    """A slot of zeros, in a shape of its own."""
    shape, dtype = tf.TensorShape(shape), variable.dtype.base_dtype
    return optimizer._get_or_make_slot_with_initializer(
        variable, tf.zeros_initializer(), shape, dtype, name, f"{optimizer.get_name()}_{name}"
    )


def gradient_function(op: tf.Operation) -> Callable[..., Any] | None:
    """None where the op is declared not differentiable; LookupError where nothing is declared."""
    return ops.get_gradient_function(op)


def op_being_differentiated(error: BaseException) -> tf.Operation | None:
    """Where `tf.gradients` was when it raised `error`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    found = [f.f_locals.get("op") for f in frames if f.f_code.co_name == "_GradientsHelper"]
    return found[-1] if found else None


def gradient_override(op: tf.Operation) -> str | None:
    """The name under which `custom_gradient` or an override map replaced the op's gradient."""
    return text_attribute(op, _GRADIENT_OVERRIDE)


def custom_gradient_parts(op: tf.Operation) -> tuple[Callable[..., Any], int] | None:
    """The function that was given to `custom_gradient`, and how many results `op` passes on.

    None for an override of another kind, and in an imported graph, which has lost the function.
    """

    def closure(function: Any) -> dict[str, Any]:
        cells = getattr(function, "__closure__", None)
        return dict(zip(function.__code__.co_freevars, cells)) if cells else {}

    try:
        wrapper = closure(gradient_function(op))["tape_grad_fn"].cell_contents
        return tuple(
            closure(wrapper)[name].cell_contents for name in ("grad_fn", "flat_result_len")
        )
    except LookupError:
        return None


def is_tensorflows_own_gradient(op: tf.Operation) -> bool:
    """Whether an override is one of TensorFlow's rewordings of a true gradient."""
    function, _ = custom_gradient_parts(op) or (None, 0)
    module = getattr(function, "__module__", "")
    if module == "tensorflow.python.ops.custom_gradient":
        return getattr(function, "__qualname__", "").startswith("recompute_grad")
    return module in ("tensorflow.python.ops.math_ops", "tensorflow.python.ops.nn_impl")


def with_gradient(tensors: Sequence[tf.Tensor], gradient: Callable[..., Any]) -> list[tf.Tensor]:
    """`tensors`, through one op whose gradient, in copies too, is `gradient(op, *seeds)`."""
    name = f"HvpTfGradient-{uuid.uuid4().hex}"
    tf.RegisterGradient(name)(gradient)
    results = tf.raw_ops.IdentityN(input=list(tensors))
    set_text_attribute(results[0].op, _GRADIENT_OVERRIDE, name)
    return results


def scratch_function() -> tf.Graph:
    """A graph whose ops may read the tensors of any other. Its `captures` lists those."""
    return func_graph.FuncGraph("scratch", collections={})


def make_plain(function: tf.Graph) -> None:
    """Only a function's graph can read eager tensors, and only a plain one can be fed."""
    function.__class__, function._building_function = tf.Graph, False
    function._graph_key = f"graph-key-{ops.uid()}/"


def hide_from_autograph(namespace: Mapping[str, Any]) -> None:
    """A `tf.function` would rewrite each of our functions that it reaches, which is slow."""
    for member in namespace.values():
        owners = member.__mro__ if isinstance(member, type) else ()
        for each in (member, *(value for owner in owners for value in vars(owner).values())):
            if isinstance(each, types.FunctionType) and each.__module__.startswith("hvp_tf"):
                each.autograph_info__ = None  # type: ignore[attr-defined]


def autographed(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function`, with Python's loops and branches over tensors traced as by `tf.function`."""
    plain = getattr(function, "python_function", function)
    return autograph.convert(recursive=True, optional_features=None, user_requested=True)(plain)


def function_names(op: tf.Operation) -> list[str]:
    """The functions that a call, `If`, `Case` or `While` runs; empty for any other op."""
    kind = op.type.replace("Stateless", "").replace("Stateful", "")
    if kind == "Case":
        return [branch.name for branch in op.get_attr("branches")]
    attrs = {
        "While": ("cond", "body"),
        "If": ("then_branch", "else_branch"),
        "PartitionedCall": ("f",),
    }.get(kind)
    if attrs:
        return [op.get_attr(attr).name for attr in attrs]
    return [op.type] if op.graph._is_function(op.type) else []


def _function(graph: tf.Graph, name: str) -> Any:
    return next(filter(None, (outer._get_function(name) for outer in enclosing_graphs(graph))))


def op_types(op: tf.Operation) -> set[str]:
    """The op's type, and those of all the ops in the functions that it runs."""
    found, pending = {op.type}, function_names(op)
    while pending:
        for node in _definition(_function(op.graph, pending.pop())).node_def:
            found.add(node.op)
            for attr in node.attr.values():
                pending += [each.name for each in (attr.func, *attr.list.func) if each.name]
    return found


def has_own_gradient(call: tf.Operation) -> bool:
    """Whether a `Defun` was given a gradient function."""
    if not call.graph._is_function(call.type):
        return False
    function = _function(call.graph, call.type)
    if re.fullmatch(r"swish_grad_(f\d+)\1", getattr(function, "grad_func_name", None) or ""):
        return False  # TensorFlow 2.0's `tf.nn.swish`, whose gradient is the true one.
    return any(getattr(function, name, None) for name in ("grad_func_name", "python_grad_func"))


def _definition(function: Any) -> Any:
    return getattr(function, "cached_definition", None) or function.definition


def _is_lost_in_import(op: tf.Operation) -> bool:
    """A custom gradient may read its graph's tensors. MatrixDiagV3 needs its static sizes."""
    if op.type == "MatrixDiagV3":
        return True
    if op.type != "IdentityN" or not gradient_override(op):
        return False
    return custom_gradient_parts(op) is not None and not is_tensorflows_own_gradient(op)


def function_graph(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    """A graph that holds the body of one of `op`'s functions.

    It is a scratch one, unless only the original will do. All who read that body share it.
    """
    known = op.graph._hvp_tf_bodies = getattr(op.graph, "_hvp_tf_bodies", {})
    signature = name, *(str(argument.shape) for argument in arguments)
    if signature not in known:
        known[signature] = _read_function(op, name, arguments)
    return known[signature]


def _traced_graph(function: Any) -> tf.Graph | None:
    """From 2.14, reading `graph` would import one for a function that has none."""
    if hasattr(function, "_cached_graph"):
        return function._cached_graph
    return getattr(function, "graph", None)


def _read_function(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    function = _function(op.graph, name)
    traced = _traced_graph(function)
    if traced is not None and any(map(_is_lost_in_import, traced.get_operations())):
        return traced
    definition = _definition(function)
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(
            definition, input_shapes=[argument.shape for argument in arguments]
        )


def fetchable(cls: _Class) -> _Class:
    """Lets `Session.run` and `nest` take a dataclass apart, as they do an `attrs` class."""
    cls.__attrs_attrs__ = dataclasses.fields(cls)  # type: ignore[attr-defined]
    return cls


def prepare_cleanup(session: tf.Session, key: tf.Tensor, op: tf.Operation) -> Callable[[Any], None]:
    """A function that runs `op` with a value for `key`, and raises once the session is gone.

    A finaliser may call it: it takes no lock, reads no graph, and needs none of the pool's threads.
    """
    limits = {"timeout_in_ms": 2000} if session.sess_str else {"inter_op_thread_pool": -1}
    options = config_pb2.CallableOptions(feed=[key.name], target=[op.name], run_options=limits)
    made = session._do_call(session._make_callable_from_options, options)
    call, handle, made._handle = type(made).__call__, made._handle, None
    reference = weakref.ref(session)

    def run(value: Any) -> None:
        living = reference()
        if living is None or living._closed:
            raise tf.errors.CancelledError(None, None, "The session is closed.")
        call(types.SimpleNamespace(_session=living, _handle=handle), value)

    return run
