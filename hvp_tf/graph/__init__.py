"""Tensors in, tensors out: flat layouts, replay, op repairs and derivatives."""
