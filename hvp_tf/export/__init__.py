"""Exports graphs for other programs: for inference in four formats, or for further training."""

from hvp_tf.export.ends import ExportError
from hvp_tf.export.loading import load
from hvp_tf.export.runtimes import Model, Port
from hvp_tf.export.saving import save
from hvp_tf.export.trainable import save_trainable

__all__ = ["ExportError", "Model", "Port", "load", "save", "save_trainable"]
