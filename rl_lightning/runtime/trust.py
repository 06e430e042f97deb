"""A checkpoint is data: what it names is imported only if it is ours, or the user says so."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_lightning import ALGORITHMS
from rl_lightning.networks.encoders import ENCODERS

_BUFFERS = ("ReplayBuffer", "ReservoirReplayBuffer", "PrioritizedReplayBuffer")
_OURS = {
    "model": set(ALGORITHMS.values()),
    "model.init_args.encoder": set(ENCODERS),
    "data.buffer": {f"rl_lightning.{name}" for name in _BUFFERS},
}
# Where plain text can be an import path.
_CODE = ("data.wrappers", "data.eval_wrappers", "trainer.callbacks", "trainer.logger", "trainer.plugins")
_CODE_IF_DOTTED = ("trainer.strategy", "trainer.profiler", "trainer.accelerator")
_ENVS = ("data.env", "data.eval_env")


def foreign_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Each place in a config that names code other than ours, by dotted key, with what it names."""
    found: dict[str, list[str]] = {}
    for key, name in _named_code(config, ""):
        if name not in _OURS.get(key, ()):
            found.setdefault(key, []).append(name)
    return {key: ", ".join(names) for key, names in found.items()}


def _named_code(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name == "class_path" or str(name).endswith(".class_path"):
                yield key, str(item)
            elif name == "pickle" and key.startswith("model"):
                yield key, "a pickled object"
            else:
                yield from _named_code(item, f"{key}.{name}".lstrip(".").removesuffix("+"))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_code(item, key)
    elif isinstance(value, str) and (
        key in _OURS
        or key in _CODE
        or (key in _CODE_IF_DOTTED and "." in value)
        or (key in _ENVS and ":" in value)
        # The parser reads text that looks like a mapping as one.
        or "class_path" in value
    ):
        yield key, value
