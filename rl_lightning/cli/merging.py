"""Merges layers of config from left to right into plain data, guided by the types that will receive the values.

jsonargparse's own merge replaces a mapping that ours extends, garbles the arguments of an encoder or a wrapper,
forgets where a value came from, and imports each class as it meets it.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any, Literal

from lightning.pytorch.loggers import Logger

from rl_lightning.cli.classes import import_class, import_path, is_ours
from rl_lightning.cli.hints import PLAIN, Kinds, base_classes, complaint, convert, kinds_of
from rl_lightning.cli.values import Saved, Value
from rl_lightning.errors import did_you_mean
from rl_lightning.naming import parameters
from rl_lightning.runtime.config import class_path, describe
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.sb3_names import sb3_hint

Layers = list[Value]
# Each key's type hint, or the schema of its section.
Schema = dict[str, Any]


class Appended(Value):
    """A value given as `key+`, which extends a list."""


class Text(str):
    """Text where any value is allowed. The parser would read a `str` there as YAML again, and make "010" eight."""


class Merger:
    """Merges one config.

    Unknown and missing keys are collected, not raised: a key in the wrong section explains a missing one, and
    its right place is known only at the end.

    Args:
        before_import: Called with a value, its key and the import path that it names. It may refuse.

    Attributes:
        given: The last value of each dotted key.
        classes: The class that was chosen at each key.
    """

    def __init__(self, before_import: Callable[[Value, str, str], None] = lambda *_: None) -> None:
        self._before_import = before_import
        self._valid_keys = ["config", "print_config", "help"]
        self._unknown: list[tuple[str, Value]] = []
        self.given: dict[str, Value] = {}
        self.classes: dict[str, type] = {}
        self.missing: list[str] = []
        self.notes: list[str] = []

    def check_unknown(self, command: str) -> None:
        for key, value in self._unknown:
            section, _, name = key.rpartition(".")
            places = [valid.rpartition(".") for valid in self._valid_keys]
            siblings = [leaf for parent, _, leaf in places if parent == section]
            # The name cut short, then the name in another section, then a misspelling.
            likely = [leaf for leaf in siblings if leaf.startswith(f"{name}_")]
            likely += ["".join(place) for place in places if place[2] == name]
            hint = sb3_hint(name) or (f" Did you mean {likely[0]!r}?" if likely else did_you_mean(name, siblings))
            command = "fit --model NAME" if section == "model" else "fit" if section else command
            mend = hint or f" `rl-lightning {command} --help` lists them all."
            raise value.error(f"Unknown {f'key {key!r}' if value.origin else f'flag --{key}'}.{mend}")

    def section(self, schema: Schema, given: dict[str, Layers], key: str = "") -> dict[str, Any]:
        prefix = f"{key}." if key else ""
        self._valid_keys += [prefix + name for name in schema]
        for name in [name for name in given if name not in schema]:
            # A run saves every argument of the DataModule, those that a subclass fixes included.
            is_fixed = key == "data" and name in parameters(EnvDataModule) and given[name][-1].origin
            if all(isinstance(layer, Saved) for layer in given[name]) or is_fixed:
                self.notes.append(f"This command does not take {prefix}{name}: left out.")
            else:
                self._unknown.append((prefix + name, given[name][-1]))
        return {name: self._value(schema[name], given[name], prefix + name) for name in schema if name in given}

    def _value(self, hint: Any, layers: Layers, key: str) -> Any:
        if isinstance(hint, dict):
            return self.section(hint, entries(layers, key), key)
        kinds, last = kinds_of(hint), self.given.setdefault(key, layers[-1])
        layers = _after_last(layers, lambda layer: layer.data is None) or [last]
        data, bases = convert(kinds, last), base_classes(kinds)
        entry = (kinds.get(dict) or [Any])[-1]
        if (Any in kinds or (str in kinds and dict in kinds and entry is Any)) and (spec := self._spec(layers, key)):
            return spec
        if isinstance(data, dict) and kinds.keys() & {dict, Any}:
            return self._mapping(entry, layers, key)
        if Any in kinds:
            return last.plain(Text)
        if data is None and (bases or not last.text):
            return None
        if (type(data) in kinds and type(data) is not list) or data in kinds.get(Literal, ()):
            return data
        is_lone = not any(isinstance(layer, Appended) or isinstance(layer.data, list) for layer in layers)
        # A lone logger stays one, but a lone callback, wrapper or width becomes a list.
        if list in kinds and data is not None and not last.is_bare_flag and not (is_lone and Logger in bases):
            return self._sequence(kinds, layers, key)
        if bases and not isinstance(data, list) and (isinstance(data, dict) or not is_dataclass(bases[0])):
            return self._instance(bases, layers, key)
        if bases or kinds.keys() <= PLAIN or (str in kinds and not callable(data)):
            raise last.error(complaint(kinds, key, last))
        # A path, an enum or a callable, which the parser checks and may import.
        self._before_import(last, key, str(last.plain()))
        return last.plain()

    def _mapping(self, entry: Any, layers: Layers, key: str) -> dict[Any, Any]:
        """Later layers add and replace entries. `{}` starts afresh."""
        merged: dict[Any, Layers] = {}
        for layer in _after_last(layers, lambda layer: not (isinstance(layer.data, dict) and layer.data)):
            for name, item in _dotted(layer) if kinds_of(entry).keys() <= PLAIN - {Any, dict} else layer.data.items():
                merged.setdefault(name, []).append(item)
        return {name: self._entry(entry, items, f"{key}.{name}") for name, items in merged.items()}

    def _entry(self, hint: Any, layers: Layers, key: str) -> Any:
        if hint is not Any:
            return self._value(hint, layers, key)
        return self._mapping(Any, layers, key) if isinstance(layers[-1].data, dict) else layers[-1].plain(Text)

    def _sequence(self, kinds: Kinds, layers: Layers, key: str) -> list[Any]:
        """A list replaces the one before it, `key+` extends it, and `key.name` reaches its last entry."""
        items: list[Layers] = []
        if Logger in base_classes(kinds) and any(isinstance(layer, Appended) for layer in layers):
            # `true`, which is the default, stands for MLflow's.
            switches = [convert(kinds, layer) for layer in layers if isinstance(convert(kinds, layer), bool)]
            layers = _after_last(layers, lambda layer: isinstance(convert(kinds, layer), bool))
            items = [[Value.of("rl_lightning.MLflowLogger")]] if all(switches[-1:]) else []
        for layer in layers:
            if isinstance(layer.data, dict) and items and "class_path" not in layer.data:
                items[-1].append(layer)
                continue
            new = [[item] for item in layer.data] if isinstance(layer.data, list) else [[layer]]
            items = items + new if isinstance(layer, Appended) else new
        hints = set(kinds[list]) - {...}
        hint = hints.pop() if len(hints) == 1 else Any
        return [self._value(hint, item, f"{key}.{index}") for index, item in enumerate(items)]

    def _spec(self, layers: Layers, key: str) -> dict[str, Any] | None:
        """`{class_path, init_args}` as data, or None if it is none. A new class starts with no arguments."""
        layers = _after_last(layers, lambda layer: isinstance(layer.data, dict) and "pickle" in layer.data)
        name, _, own = split_class(layers, Value.plain)
        if name is None or not isinstance(name.data, str) or not (own or isinstance(layers[-1].data, dict)):
            return None
        return {"class_path": name.data, "init_args": self._mapping(Any, own, key)}

    def _instance(self, bases: list[type], layers: Layers, key: str) -> dict[str, Any] | None:
        """A subclass of `bases`. When layers switch the class, arguments that the new one shares stay."""
        name, inherited, own = split_class(layers, lambda name: str(name.plain()).rpartition(".")[2].lower())
        if name is None and inspect.isabstract(bases[0]):
            return None
        name = name or Value(class_path(bases[0]), layers[-1].origin)
        self._before_import(name, key, path := import_path(name, bases, key))
        chosen = self.classes[key] = import_class(path, name, bases, key)
        known, given, mine = parameters(chosen), entries(inherited + own, key), entries(own, key)
        if dropped := [each for each in given if each not in mine and each not in known]:
            self.notes.append(f"{chosen.__name__} does not take {', '.join(dropped)}: left out.")
        schema = {each: parameter.annotation for each, parameter in known.items()}
        arguments = self.section(schema, {each: given[each] for each in given if each not in dropped}, key)
        self._valid_keys += [f"{key}.class_path", f"{key}.init_args"]
        lacks_folder = (
            "save_dir" in known.keys() - arguments.keys() and known["save_dir"].default is inspect.Parameter.empty
        )
        if chosen.__module__.startswith("lightning.") and lacks_folder:
            # Where a Trainer puts the logger that it makes itself.
            arguments["save_dir"] = "."
        for each, parameter in known.items():
            if parameter.default is inspect.Parameter.empty and arguments.get(each) is None:
                self.missing.append(f"{key}.{each}")
        arguments = (_defaults(chosen) if is_ours(bases[0]) else {}) | arguments
        spec = {"class_path": class_path(chosen) if is_ours(chosen) else path, "init_args": arguments}
        return arguments if is_dataclass(chosen) else spec


def _defaults(cls: type) -> dict[str, Any]:
    """A user's subclass may put defaults of its own into the **kwargs that it forwards, so those are left out."""
    known = parameters(cls) if is_ours(cls) else inspect.signature(cls).parameters
    defaults = {name: each.default for name, each in parameters(cls).items() if name in known}
    return describe(defaults)[0]


def entries(layers: Iterable[Value], key: str = "") -> dict[str, Layers]:
    """Each argument's layers, from the layers of their section. A dotted name reaches deeper."""
    found: dict[str, Layers] = {}
    for layer in layers:
        if layer.data is None:
            continue
        if not isinstance(layer.data, dict):
            raise layer.error(f"{key} is a section. Set its keys, as in `--{key}.KEY VALUE`.")
        for dotted, value in layer.data.items():
            name, _, rest = str(dotted).partition(".")
            value = value.under(rest) if rest else value
            if name.endswith("+"):
                name, value = name[:-1], Appended(value.data, value.origin, value.text)
            found.setdefault(name, []).append(value)
    return found


def split_class(layers: Layers, identity: Callable[[Value], Any]) -> tuple[Value | None, Layers, Layers]:
    """The last class named, the arguments given to other classes before it, and those given to it."""
    name: Value | None = None
    inherited: Layers = []
    own: Layers = []
    for layer in layers:
        arguments = dict(layer.data) if isinstance(layer.data, dict) else {"class_path": layer}
        named = arguments.pop("class_path", Value(None))
        if named.data is not None:
            if name and identity(named) != identity(name):
                inherited, own = inherited + own, []
            name = named
        nested = arguments.pop("init_args", Value(None))
        if not isinstance(nested.data, dict | None):
            raise nested.error("init_args must be a mapping, such as {key: value}.")
        for twice in arguments.keys() & (nested.data or {}).keys():
            raise arguments[twice].error(f"{twice!r} is set in init_args too. Keep one of the two.")
        own += [mapping for mapping in (nested, Value(arguments, layer.origin)) if mapping.data]
    return name, inherited, own


def _after_last(layers: Layers, resets: Callable[[Value], bool]) -> Layers:
    return layers[max((index + 1 for index, layer in enumerate(layers) if resets(layer)), default=0) :]


def _dotted(mapping: Value) -> Iterator[tuple[Any, Value]]:
    """Undo the nesting of a flag such as `--tags.mlflow.user`, where the dots belong to the name."""
    for name, item in mapping.data.items():
        if isinstance(item.data, dict) and item.data:
            yield from ((f"{name}.{rest}", leaf) for rest, leaf in _dotted(item))
        else:
            yield name, item
