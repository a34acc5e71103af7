"""Turns graphs into faster ones that give the same numbers."""
