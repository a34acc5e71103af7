"""Steps that change the variables."""
