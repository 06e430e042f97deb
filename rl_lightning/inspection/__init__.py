"""`check`: how an env or a dataset will be read, before any training."""
