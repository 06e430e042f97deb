"""Whether a simulator can be evaluated in a second copy."""

import logging
from collections.abc import Callable

from rl_lightning.envs.base import Envs
from rl_lightning.envs.layers import bare_ids
from rl_lightning.errors import ConfigError, RLLightningError, first_line

log = logging.getLogger(__name__)


def second_or_same(training: Envs, start: Callable[[], Envs], is_alike: bool) -> Envs:
    """What `start` makes, or the training envs where there can be no others. `is_alike` says that those would do."""
    cause = "it allows one simulation in a process"
    if not training.is_singular:
        try:
            if (second := start()).ask(bare_ids) != training.ask(bare_ids):
                return second
            cause = "its callable returned the same one again"
        except Exception as error:
            if isinstance(error, RLLightningError) or not is_alike:
                raise
            cause = f"making a second one failed ({type(error).__name__}: {first_line(error)})"
    if not is_alike:
        raise ConfigError(
            f"Validation cannot have a simulator of its own, since {cause}. Leave out eval_env, eval_env_kwargs and "
            "eval_wrappers, or set val_every to 0 and test afterwards."
        )
    log.warning(f"Validation borrows the training envs, since {cause}. Each one cuts their open episodes short.")
    return training
