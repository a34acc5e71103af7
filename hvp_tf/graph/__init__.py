"""Walking, replay and control flow: what a graph is, whatever its ops compute."""
