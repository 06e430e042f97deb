"""Merges layers of config, left to right, guided by the signatures that will receive the values.

jsonargparse's own merge forgets where a value came from, imports each class as it meets it, and builds
objects that must stay data. Here only the class that wins is imported, and a complaint names its line.
"""

import inspect
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from rl_lightning.cli.classes import ParamData, import_class, import_path, is_ours, parameters, short_names
from rl_lightning.cli.hints import MISMATCH, Hint, is_bare_flag
from rl_lightning.cli.recipes import Call, Converted
from rl_lightning.cli.values import Value
from rl_lightning.errors import did_you_mean
from rl_lightning.runtime.config import class_path

Layers = list[Value]


class Appended(Value):
    """A value given as `key+`, which extends a list."""


class Resolver:
    """Resolves one config.

    Unknown and missing keys are collected, not raised: a key in the wrong section explains a missing one, and
    its right place is known only at the end.

    Args:
        before_import: Called with a value, its key and the import path that it names. It may refuse.
        command: The one whose help lists the keys.
    """

    def __init__(self, before_import: Callable[[Value, str, str], None], command: str = "fit") -> None:
        self.before_import, self.command = before_import, command
        self.valid_keys: list[str] = []
        self.unknown: list[tuple[str, Value]] = []
        self.missing: list[str] = []
        self.notes: list[str] = []
        self.calls: list[Call] = []

    def check_unknown(self) -> None:
        for key, value in self.unknown:
            section, _, name = key.rpartition(".")
            places = [valid.rpartition(".") for valid in self.valid_keys]
            siblings = [leaf for parent, _, leaf in places if parent == section]
            # The name cut short, then the name in another section, then a misspelling.
            likely = [leaf for leaf in siblings if leaf.startswith(f"{name}_")]
            likely += ["".join(place) for place in places if place[2] == name]
            hint = f" Did you mean {likely[0]!r}?" if likely else did_you_mean(name, siblings)
            command = "fit --model NAME" if section == "model" else "fit" if section else self.command
            mend = hint or f" `rl-lightning {command} --help` lists them all."
            raise value.error(f"Unknown {f'key {key!r}' if value.origin else f'flag --{key}'}.{mend}")

    def call(
        self,
        function: Callable[..., Any],
        given: Mapping[str, Layers],
        key: str,
        *,
        known: Mapping[str, ParamData] | None = None,
        fill_defaults: bool = True,
    ) -> Call:
        """The arguments for `function`, from each one's layers. `known` narrows those that it takes."""
        known = parameters(function) if known is None else known
        prefix = f"{key}." if key else ""
        self.valid_keys += [prefix + name for name in known]
        self.unknown += [(prefix + name, values[-1]) for name, values in given.items() if name not in known]
        # A user's subclass may put defaults of its own into the **kwargs that it forwards.
        own = known if is_ours(function) else inspect.signature(function).parameters
        call = Call(function, key)
        self.calls.append(call)
        for name, parameter in known.items():
            values = given.get(name, [])
            if parameter.default is inspect.Parameter.empty and all(v.data is None for v in values[-1:]):
                self.missing.append(prefix + name)
                call.arguments[name] = None
            elif values:
                call.arguments[name] = self.value(Hint(parameter.annotation), values, prefix + name)
                call.origins[name] = values[-1].origin
            elif fill_defaults and name in own and _is_plain(parameter.default):
                call.arguments[name] = parameter.default
        return call

    def value(self, hint: Hint, layers: Layers, key: str) -> Any:
        last = layers[-1]
        layers = _after_last(layers, lambda layer: layer.data is None) or [last]
        is_mapping, is_list = isinstance(last.data, dict), isinstance(last.data, list)
        if hint.takes_spec and not is_list and (spec := self.spec(layers, key)):
            return spec
        if hint.anything:
            return self.anything(layers, key)
        if (scalar := hint.scalar(last)) is not MISMATCH:
            return scalar
        if last.data is not None and not is_bare_flag(last):
            if is_mapping and hint.entry:
                return self.mapping(hint.entry, layers, key)
            if is_mapping and hint.group:
                return self.call(hint.group, entries(layers, key), key)
            # A lone logger stays one, but a lone callback, wrapper or width becomes a list.
            if hint.sequence and not (hint.sequence is abc.Iterable and hint.classes and _is_lone(layers)):
                return self.sequence(hint, layers, key)
            if hint.classes and not is_list:
                return self.instance(hint.classes, layers, key)
            if hint.others and str not in hint.scalars:
                return self.convert(hint.others, last, key)
        raise last.error(hint.complaint(key, last))

    def anything(self, layers: Layers, key: str) -> Any:
        return self.mapping(Any, layers, key) if isinstance(layers[-1].data, dict) else layers[-1].plain()

    def mapping(self, entry: Any, layers: Layers, key: str) -> dict[Any, Any]:
        """Later layers add and replace entries. `{}` starts afresh."""
        merged: dict[Any, Layers] = {}
        hint = Hint(entry)
        holds_scalars = not (hint.anything or hint.entry or hint.group or hint.classes)
        for layer in _after_last(layers, lambda layer: not (isinstance(layer.data, dict) and layer.data)):
            for name, item in _dotted(layer) if holds_scalars else layer.data.items():
                merged.setdefault(name, []).append(item)
        if hint.anything:
            return {name: self.anything(items, f"{key}.{name}") for name, items in merged.items()}
        return {name: self.value(hint, items, f"{key}.{name}") for name, items in merged.items()}

    def sequence(self, hint: Hint, layers: Layers, key: str) -> Any:
        """A list replaces the one before it, `key+` extends it, and `key.name` reaches its last entry."""
        items: list[Layers] = []
        for layer in layers:
            if isinstance(layer.data, dict) and items and "class_path" not in layer.data:
                items[-1].append(layer)
                continue
            new = [[item] for item in layer.data] if isinstance(layer.data, list) else [[layer]]
            items = items + new if isinstance(layer, Appended) else new
        item_hint = Hint(hint.item)
        if _is_lone(layers) and item_hint.scalars and not item_hint.entry and item_hint.scalar(layers[-1]) is MISMATCH:
            raise layers[-1].error(hint.complaint(key, layers[-1]))
        values = [self.value(item_hint, item, f"{key}.{index}") for index, item in enumerate(items)]
        return tuple(values) if hint.sequence is tuple else values

    def spec(self, layers: Layers, key: str) -> dict[str, Any] | None:
        """`{class_path, init_args}` as data, or None if it is none. A new class starts with no arguments."""
        layers = _after_last(layers, lambda layer: isinstance(layer.data, dict) and "pickle" in layer.data)
        name, _, own = split_class(layers, Value.plain)
        if name is None or not isinstance(name.data, str) or not (own or isinstance(layers[-1].data, dict)):
            return None
        arguments = self.mapping(Any, own, key)
        return {"class_path": name.plain(), "init_args": arguments}

    def instance(self, bases: list[type], layers: Layers, key: str) -> Call:
        """A subclass of `bases`. When layers switch the class, arguments that the new one shares stay."""
        name, inherited, own = split_class(layers, _bare_name)
        name = name or Value(bases[0].__name__, layers[-1].origin)
        if is_bare_flag(name):
            raise name.error(f"--{key} needs a value, such as {next(iter(short_names(bases)))}.")
        path = import_path(name, bases, key)
        self.before_import(name, key, path)
        chosen = import_class(path, name, bases, key)
        given, mine = entries(inherited + own, key), entries(own, key)
        # A saved config lists the parents' arguments too, even those that a subclass fixes.
        parents = [parameters(parent) for parent in chosen.__mro__[1:] if is_ours(parent)]
        fixed = [each for each in mine if mine[each][-1].origin and any(each in known for known in parents)]
        spare = [each for each in given if each not in mine or each in fixed]
        if dropped := [each for each in spare if each not in parameters(chosen)]:
            self.notes.append(f"{chosen.__name__} does not take {', '.join(dropped)}: left out.")
        given = {each: values for each, values in given.items() if each not in dropped}
        call = self.call(chosen, given, key, fill_defaults=is_ours(bases[0]))
        call.class_path = class_path(chosen) if is_ours(chosen) else path
        self.valid_keys += [f"{key}.class_path", f"{key}.init_args"]
        return call

    def convert(self, types: list[Any], value: Value, key: str) -> Converted:
        if any(not inspect.isclass(member) or member in (type, abc.Callable) for member in types):
            self.before_import(value, key, str(value.plain()))
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=reduce(or_, types))
        try:
            parsed = parser.parse_object({"value": value.plain()})
        except ArgumentError as error:
            reason = " ".join(str(error).removeprefix('Parser key "value":').split())
            raise value.error(f"{key}: {reason}") from None
        return Converted(value.plain(), parser.instantiate(parsed).value)


def entries(layers: Iterable[Value], key: str) -> dict[str, Layers]:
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


def _bare_name(name: Value) -> str:
    return str(name.plain()).rpartition(".")[2].lower()


def _after_last(layers: Layers, resets: Callable[[Value], bool]) -> Layers:
    return layers[max((index + 1 for index, layer in enumerate(layers) if resets(layer)), default=0) :]


def _is_lone(layers: Layers) -> bool:
    return not any(isinstance(layer, Appended) or isinstance(layer.data, list) for layer in layers)


def _dotted(mapping: Value) -> Iterator[tuple[Any, Value]]:
    """Undo the nesting of a flag such as `--tags.mlflow.user`, where the dots belong to the name."""
    for name, item in mapping.data.items():
        if isinstance(item.data, dict) and item.data:
            yield from ((f"{name}.{rest}", leaf) for rest, leaf in _dotted(item))
        else:
            yield name, item


def _is_plain(data: Any) -> bool:
    if type(data) in (list, tuple):
        return all(map(_is_plain, data))
    return data is None or type(data) in (bool, int, float, str)
