"""Built-in tasks, which `env` takes by name."""

from typing import NamedTuple


class Task(NamedTuple):
    """A built-in env.

    Attributes:
        path: Its class. A static `derive_columns(columns, wanted)` there completes recorded episodes.
        extra: The extra that it needs.
        demonstrations: How to get some.
        without_dependencies: A package that it needs too, and whose own pins would hold back other extras.
    """

    path: str
    extra: str
    demonstrations: str = ""
    without_dependencies: str = ""


TASKS = {
    "matrix-game": Task("rl_lightning.envs.tasks.matrix_game:MatrixGame", "multiagent"),
    "predator-prey": Task("rl_lightning.envs.tasks.predator_prey:PredatorPrey", "multiagent"),
    "pusht": Task(
        "rl_lightning.envs.tasks.pusht:PushT",
        "pusht",
        "The human ones are in https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip.",
    ),
    "simxarm": Task(
        "rl_lightning.envs.tasks.simxarm:XarmLift",
        "simxarm",
        "Make scripted ones with `rl-lightning collect --config PRESET --scripted --noise 0.2 --output PATH`.",
        without_dependencies="gym-xarm",
    ),
}
