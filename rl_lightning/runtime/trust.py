"""A checkpoint is data: what it names is imported only if it is ours, or the user says so."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning.pytorch import callbacks
from torch.nn.modules import activation

from rl_lightning import ALGORITHMS
from rl_lightning.errors import CheckpointError
from rl_lightning.networks.custom import is_short_name
from rl_lightning.networks.encoders import ENCODERS
from rl_lightning.networks.layers import TORCH_PREFIXES

_BUFFERS = ("ReplayBuffer", "ReservoirReplayBuffer", "PrioritizedReplayBuffer", "HindsightReplayBuffer")
# Their arguments name no code, and no place to write but those in `_PLACES`.
_STOCK = ["EarlyStopping", "ModelCheckpoint", "Timer", "LearningRateMonitor", "DeviceStatsMonitor"]
_STOCK += ["ModelSummary", "RichModelSummary", "TQDMProgressBar", "RichProgressBar"]
_PLACES = {"dirpath", "filename", "tracking_uri"}
_ACTIVATION = "model.init_args.activation"
_TRUSTED = {
    "trainer.callbacks": {"rl_lightning.StepProgressBar"}
    | {f"{module}.{name}" for name in _STOCK for module in (callbacks.__name__, getattr(callbacks, name).__module__)},
    "trainer.logger": {"rl_lightning.MLflowLogger"},
    "model": set(ALGORITHMS.values()),
    "model.init_args.encoder": set(ENCODERS),
    _ACTIVATION: {home + name for home in TORCH_PREFIXES for name in activation.__all__}
    | {"torch.nn.Identity", "torch.nn.modules.linear.Identity"},
    "data.buffer": {f"rl_lightning.{name}" for name in _BUFFERS},
    "data.relative": {"rl_lightning.Relative"},
    "data.game": {"rl_lightning.Game"},
}
# Where plain text can be an import path.
_CODE = ("data.wrappers", "data.eval_wrappers", "trainer.callbacks", "trainer.logger", "trainer.plugins")
_CODE_IF_DOTTED = ("trainer.strategy", "trainer.profiler", "trainer.accelerator")
_ENVS = ("data.env", "data.eval_env")
_PLAYERS = re.compile(r"data\.game\.(init_args\.)?(frozen|opponents)")
# These, a checkpoint's path, and the name of what could not be saved are never imported.
_BUILT_IN_PLAYER = re.compile(r"random|self|frozen|.*\.ckpt|.*/.*|<.*")


def foreign_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Each name in a config that is not trusted, with its dotted key."""
    return {name: key for key, name in _named_code(config, "") if name not in _TRUSTED.get(key, ())}


def check_trust(config: Mapping[str, Any], named: Collection[str], source: str, mend: str) -> None:
    """Refuse a checkpoint's config if it brings in code that the user has not named."""
    if code := ", ".join(f"{name} ({key})" for name, key in foreign_code(config).items() if name not in named):
        raise CheckpointError(f"{source} names code that is not part of rl-lightning: {code}. If you trust it, {mend}.")


def _named_code(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name == "class_path" or str(name).endswith(".class_path"):
                yield key, str(item)
            elif str(name).rpartition(".")[2] in _PLACES and key.startswith("trainer") and item:
                yield f"{key}.{name}", str(item)
            elif str(name).rpartition(".")[2] == "trust_teacher" and item:
                yield key, "whatever its teacher names"
            elif f"{key}.{name}".replace(".init_args", "") == "data.game.trust" and item:
                yield key, "whatever its opponents name"
            elif name == "pickle" and key.startswith("model"):
                yield key, "a pickled object"
            else:
                yield from _named_code(item, f"{key}.{name}".lstrip(".").removesuffix("+"))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_code(item, key)
    elif isinstance(value, str) and (
        (key in _TRUSTED and not (key == _ACTIVATION and is_short_name(value)))
        or key in _CODE
        or (key in _CODE_IF_DOTTED and "." in value)
        or (key in _ENVS and ":" in value)
        or (_PLAYERS.match(key) and not _BUILT_IN_PLAYER.fullmatch(value))
        # The parser reads text that looks like a mapping as one.
        or "class_path" in value
    ):
        yield key, value
