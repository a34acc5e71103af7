"""Eager code on the engine: functions of a batch are traced into a private graph and session."""
