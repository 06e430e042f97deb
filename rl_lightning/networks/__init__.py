"""Plain torch modules: encoders, heads, distributions and the networks made of them."""
