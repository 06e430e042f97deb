"""Reads what Stable-Baselines3 and its zoo wrote, without either of them."""
