"""The curvature of a Keras model, on Keras 3 with TensorFlow and on tf-keras."""

from hvp_tf import compat as _compat
from hvp_tf.keras.binding import bind
from hvp_tf.keras.callback import CurvatureCallback

__all__ = ["CurvatureCallback", "bind"]

_compat.hide_from_autograph(globals())
