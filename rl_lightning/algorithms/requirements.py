"""What algorithms ask of an env's spaces, each refused in the same words."""

from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError


def is_one_choice(spaces: Spaces) -> bool:
    return spaces.action.size == 1 and not spaces.action.num_continuous


def algorithms_for(spaces: Spaces) -> list[str]:
    """Those that learn one agent's actions of this kind from an env alone."""
    if spaces.action.unbounded:
        return ["PPO", "A2C"]
    if not spaces.action.sizes:
        return ["PPO", "A2C", "SAC", "TD3", "DDPG", "TQC", "XQC", "DreamerV3", "TDMPC", "TDMPC2"]
    return ["PPO", "A2C", *["DQN", "SAC"] * is_one_choice(spaces), "DreamerV3"]


def _either(spaces: Spaces) -> str:
    *others, last = algorithms_for(spaces)
    return f"{', '.join(others)} or {last}"


def require_one_agent(algorithm: object, spaces: Spaces) -> None:
    if spaces.team:
        raise ConfigError(f"{type(algorithm).__name__} is for one agent, and this env has several. Use QMIX or PPO.")


def require_actions(algorithm: object, spaces: Spaces, fits: bool, kind: str) -> None:
    require_one_agent(algorithm, spaces)
    if not fits:
        raise ConfigError(
            f"{type(algorithm).__name__} chooses {kind}, but the env's action space is {spaces.action.space}. "
            f"Use {_either(spaces)}."
        )


def require_continuous(algorithm: object, spaces: Spaces) -> None:
    require_actions(algorithm, spaces, not spaces.action.sizes, "continuous actions")


def require_bounded(algorithm: object, spaces: Spaces, otherwise: str = "") -> None:
    """A simulator scales its own actions, for a policy that acts from -1 to 1."""
    if (unbounded := spaces.action.unbounded) and not spaces.is_simulator:
        raise ConfigError(
            f"{type(algorithm).__name__} needs two finite bounds on every action, and {', '.join(unbounded)} lacks "
            f"them. Bound the env's action space, or {otherwise or f'use {_either(spaces)}'}."
        )
