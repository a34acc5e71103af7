"""The model's copy and its derivatives. Tensors in, tensors out."""
