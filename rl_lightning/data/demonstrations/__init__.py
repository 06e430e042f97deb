"""Recorded episodes: their formats, how they meet an env's spaces, and how they become batches."""
