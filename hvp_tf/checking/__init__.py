"""`check`: tests an operator against the values of its loss."""
