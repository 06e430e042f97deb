"""What a policy is worth, estimated from logs alone."""
