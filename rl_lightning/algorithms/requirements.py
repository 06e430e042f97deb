"""What algorithms ask of an env's spaces, each refused in the same words."""

from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError


def require_one_agent(algorithm: object, spaces: Spaces) -> None:
    if spaces.team:
        raise ConfigError(f"{type(algorithm).__name__} is for one agent, and this env has several. Use QMIX or PPO.")


def require_continuous(algorithm: object, spaces: Spaces) -> None:
    require_one_agent(algorithm, spaces)
    if spaces.action.sizes:
        raise ConfigError(
            f"{type(algorithm).__name__} chooses continuous actions, but the env's action space is "
            f"{spaces.action.space}. Use PPO or A2C, which take any space, or DQN for a Discrete."
        )


def require_bounded(algorithm: object, spaces: Spaces, otherwise: str = "use PPO") -> None:
    if unbounded := spaces.action.unbounded:
        raise ConfigError(
            f"{type(algorithm).__name__} needs two finite bounds on every action, and {', '.join(unbounded)} lacks "
            f"them. Bound the env's action space, or {otherwise}."
        )
