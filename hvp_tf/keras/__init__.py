"""The curvature of a Keras model, on Keras 3 with TensorFlow and on tf-keras."""

from hvp_tf import compat as _compat
from hvp_tf.keras.binding import bind, operator
from hvp_tf.keras.callback import CurvatureCallback
from hvp_tf.keras.influences import influence
from hvp_tf.keras.laplace import Laplace

__all__ = ["CurvatureCallback", "Laplace", "bind", "influence", "operator"]

_compat.hide_from_autograph(globals())
