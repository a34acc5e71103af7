"""Old names, so that existing code switches to hvp_tf by changing an import."""
