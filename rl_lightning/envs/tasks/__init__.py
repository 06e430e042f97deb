"""Built-in tasks, which `env` takes by name."""

# The name, the class, and the extra that it needs.
TASKS = {
    "matrix-game": ("rl_lightning.envs.tasks.matrix_game:MatrixGame", "multiagent"),
    "predator-prey": ("rl_lightning.envs.tasks.predator_prey:PredatorPrey", "multiagent"),
}
