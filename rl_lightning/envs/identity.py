"""What an env is, whatever made it."""

from typing import Any


def describe_env(env: Any) -> dict[str, Any]:
    """Plain data that is equal for two copies of one env, and differs between two tasks."""
    bare, spec = env.unwrapped, getattr(env, "spec", None)
    return {"name": spec.id if spec else f"{type(bare).__module__}:{type(bare).__qualname__}"}
