"""Reads YAML as people and their editors write it, keeping each value's line."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.cli.values import Saved, Value
from rl_lightning.errors import ConfigError
from rl_lightning.yaml_text import RUN_MARK, read_scalar

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
_ALWAYS_WRITTEN = {"lr_warmup_steps", "compile", "encoder", "channels", "image_features", "hidden_sizes"}

_UNQUOTED = "unquoted"
_STANDARD = "tag:yaml.org,2002:"
_READ_AS_UNQUOTED = {_UNQUOTED, *(_STANDARD + name for name in ("int", "float", "bool", "null"))}
_TAGS = {*_READ_AS_UNQUOTED, *(_STANDARD + name for name in ("str", "seq", "map"))}


class _Reader(yaml.BaseLoader):
    """Turns PyYAML's node graph into values. No tag ever constructs an object."""

    def __init__(self, text: str, source: str) -> None:
        super().__init__(io.StringIO(text))
        self.source = source
        self.depth = 0
        self.count = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNQUOTED if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.check_limits(self.peek_event().start_mark, self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def place(self, mark: Any) -> str:
        return f"{self.source}, line {mark.line + 1}"

    def check_limits(self, mark: Any, depth: int) -> None:
        self.count += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self.place(mark)}: nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if self.count > MAX_VALUES:
            raise ConfigError(
                f"{self.source} holds more than {MAX_VALUES:,} keys and values, counting what its aliases "
                "repeat. Keep large data in a file of its own."
            )

    def read(self) -> Value | None:
        node = self.get_single_node()
        # Counted again, now that aliases are followed.
        self.count = 0
        return None if node is None else self.convert(node, 1)

    def convert(self, node: yaml.Node, depth: int) -> Value:
        self.check_limits(node.start_mark, depth)
        origin = self.place(node.start_mark)
        if node.tag not in _TAGS:
            tag = node.tag.replace(_STANDARD, "!!")
            raise ConfigError(f"{origin}: a config is plain data. Remove the tag {tag}.")
        if isinstance(node, yaml.MappingNode):
            return Value(self.convert_mapping(node, depth), origin)
        if isinstance(node, yaml.SequenceNode):
            return Value([self.convert(item, depth + 1) for item in node.value], origin)
        if node.tag not in _READ_AS_UNQUOTED:
            return Value(node.value, origin, node.value)
        # YAML keeps a pasted no-break space.
        return Value(read_scalar(text := node.value.strip()), origin, text)

    def convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[Any, Value]:
        entries: dict[Any, Value] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            key = self.convert(key_node, depth + 1)
            if key.text is None:
                raise key.error("a key must be a name, not a list or a mapping.")
            name = key.data if type(key.data) is int and str(key.data) == key.text else key.text
            if name in lines:
                raise key.error(f"{name!r} is already set on line {lines[name]}. Keep one of the two.")
            lines[name] = key_node.start_mark.line + 1
            entries[name] = replace(self.convert(value_node, depth + 1), origin=key.origin)
        if merged := entries.pop("<<", None):
            for base in merged.data if isinstance(merged.data, list) else [merged]:
                if not isinstance(base.data, dict):
                    raise merged.error("`<<` takes an alias of a mapping, such as `<<: *defaults`.")
                entries = base.data | entries
        return entries


def read_yaml(text: str, source: str) -> Value | None:
    """The one document in `text`, or None if there is none. Errors name `source` and the line."""
    try:
        return _Reader(text, source).read()
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('"<file>", ', "").split())
        raise ConfigError(f"{source} is not valid YAML: {problem}") from None


def read_config(path: Path, source: str) -> Value:
    """A config file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source} is larger than {MAX_BYTES // 1024} KiB, the limit for a config.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{source} is not Unicode text ({error}). Save it as UTF-8.") from None
    config = read_yaml(text, source)
    if config is None or config.data is None:
        raise ConfigError(f"{source} is empty. `rl-lightning fit --print_config` prints a config to start from.")
    if not isinstance(config.data, dict):
        raise config.error("a config is made of `key: value` lines, such as `model: PPO`.")
    _unset_default_widths(config)
    if text.startswith(RUN_MARK):
        return replace(config, data={key: Saved(**vars(value)) for key, value in config.data.items()})
    return config


def _unset_default_widths(config: Value) -> None:
    """0.1.0 wrote every argument, and its default `hidden_sizes` meant what null does now."""
    model = config.data.get("model", Value(None)).plain()
    if isinstance(model, dict) and model.get("class_path") in [
        f"rl_lightning.{name}" for name in ("A2C", "PPO", "DQN")
    ]:
        given = model.get("init_args")
        is_released = isinstance(given, dict) and given.keys() >= _ALWAYS_WRITTEN and "weight_decay" not in given
        if is_released and given["hidden_sizes"] == [64, 64]:  # type: ignore[index]
            config.data["model"].data["init_args"].data["hidden_sizes"] = Value(None, config.origin)
