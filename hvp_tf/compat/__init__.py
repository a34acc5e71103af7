"""Every difference between TensorFlow versions, and every private TensorFlow name."""

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import list_ops

from hvp_tf.compat.control_flow import (
    functional_case,
    functional_cond,
    functional_while,
    in_control_flow,
    is_in_context,
    light_cond,
    light_while,
    loop_passes_gradients,
    xla_call,
    xla_while,
)
from hvp_tf.compat.devices import has_gpu, hides_gpus, note_session, uses_tf32
from hvp_tf.compat.eager import (
    attributes_of,
    autographed,
    draws_apart,
    eager_mode,
    hide_from_autograph,
    is_eager_outside_functions,
    outside_strategy,
)
from hvp_tf.compat.functions import (
    captured,
    create_like,
    function_graph,
    function_library,
    function_names,
    has_own_gradient,
    make_plain,
    op_types,
    scratch_function,
    was_traced,
)
from hvp_tf.compat.gradients import (
    custom_gradient_parts,
    gradient_function,
    gradient_override,
    is_tensorflows_own_gradient,
    op_being_differentiated,
    with_gradient,
    with_gradient_functions,
)
from hvp_tf.compat.graphs import (
    birth,
    creation_stack,
    enclosing_graphs,
    is_colocated,
    is_stateful,
    make_wait,
    reopened,
    reroute,
    set_device,
    set_text_attribute,
    text_attribute,
)
from hvp_tf.compat.keras import (
    class_weigher,
    compiled_losses,
    keras_layers,
    keras_mask,
    repeats_for_ever,
)
from hvp_tf.compat.optimizers import number_slot, rate_attribute, with_rate
from hvp_tf.compat.release import (
    HAS_KERAS_APART,
    IS_TF1,
    RELEASE,
    cpu_kernels,
    has_xla,
    is_installed,
    uses_onednn,
)
from hvp_tf.compat.sessions import (
    default_session,
    feed_against_grappler,
    fetchable,
    is_local,
    past_hooks,
    prepare_cleanup,
    prepare_run,
)
from hvp_tf.compat.variables import (
    Variable,
    checkpoint_entry,
    held_by,
    is_eager,
    is_keras_variable,
    is_ref,
    is_symbolic,
    is_tensor,
    variable_from_proto,
    variable_parts,
    variable_source,
)
