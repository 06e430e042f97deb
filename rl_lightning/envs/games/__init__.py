"""Envs whose agents take turns, or learn apart from one another."""
