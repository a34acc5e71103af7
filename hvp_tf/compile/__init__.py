"""Rewrites graphs so that they run faster: on other rows, without loops, or tuned for products."""
