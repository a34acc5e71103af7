"""Other libraries' names, so that existing code can switch to hvp_tf by changing an import."""
