"""Envs stepped in other processes.

Gymnasium's AsyncVectorEnv takes a process per env, runs the user's script again or forks a threaded parent,
and waits for ever on an env that hangs.
"""

from rl_lightning.envs.workers.pool import WorkerPool

__all__ = ["WorkerPool"]
