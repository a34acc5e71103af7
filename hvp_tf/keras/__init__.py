"""The curvature of a Keras model, on Keras 3 with TensorFlow and on tf-keras."""

from hvp_tf import compat as _compat
from hvp_tf.keras.binding import bind, operator
from hvp_tf.keras.callback import CurvatureCallback

__all__ = ["CurvatureCallback", "bind", "operator"]

_compat.hide_from_autograph(globals())
