"""What acts: while collecting, evaluating and deployed."""
