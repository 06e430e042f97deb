"""Policies for games: one for each side, and several that share a table."""
