"""Making and stepping environments, and translating their spaces."""
