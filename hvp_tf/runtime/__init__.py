"""All that touches a session."""
