"""Starting each env's step counter somewhere below its time limit, so that they do not all time out together."""

from typing import Any

import numpy as np

from rl_lightning.envs.layers import declared, has, stacks
from rl_lightning.errors import ConfigError

# That of Isaac Lab and mjlab, and that of ManiSkill and Gymnasium's TimeLimit.
_COUNTERS = ("episode_length_buf", "_elapsed_steps")


def give_head_starts(env: Any, seed: int) -> None:
    """Call just after a reset."""
    rng, limit = np.random.default_rng([seed, *b"head start"]), declared(env).time_limit
    for stack in stacks(env):
        counters = ((layer, name) for layer in stack for name in _COUNTERS if has(layer, name))
        if not limit or (counter := next(counters, None)) is None:
            raise ConfigError(
                "random_first_lengths moves the step counter of an env's time limit, and this env shows none. "
                "Give it Gymnasium's TimeLimit, or leave random_first_lengths out."
            )
        steps = getattr(*counter)
        drawn = rng.integers(limit, size=np.shape(steps))
        if hasattr(steps, "new_tensor"):
            # A simulator may hold a view of it.
            setattr(*counter, steps.copy_(steps.new_tensor(drawn)))
        else:
            setattr(*counter, drawn if drawn.ndim else int(drawn))
