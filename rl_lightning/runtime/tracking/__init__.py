"""MLflow tracking: `logger` queues, `outbox` writes to the `spool`, `writer` empties it into a `store`."""

from rl_lightning.runtime.tracking.logger import MLflowLogger

__all__ = ["MLflowLogger"]
