"""A user's own module, to and from what a config holds."""

import base64
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cloudpickle
from torch import nn

from rl_lightning.naming import describe_factory, resolve_factory

# A built-in name, an import path, `{class_path, init_args}`, a module, or a callable that makes one.
ModuleSpec = str | dict[str, Any] | Callable[..., Any]


def is_short_name(spec: Any) -> bool:
    return isinstance(spec, str) and not {".", ":"} & set(spec)


def is_pickled(spec: Any) -> bool:
    return isinstance(spec, Mapping) and "pickle" in spec


def module_factory(spec: Any, what: str) -> Callable[..., Any]:
    """What makes the module anew for each network. One that was given whole is copied, with its weights."""
    if is_pickled(spec):
        spec = cloudpickle.loads(base64.b64decode(spec["pickle"]))
    return partial(copy.deepcopy, spec) if isinstance(spec, nn.Module) else resolve_factory(spec, what)


def describe_module(spec: ModuleSpec) -> Any:
    """The module as a config holds it. An object with no name is pickled, and opens only when trusted."""
    try:
        return describe_factory(spec)
    except TypeError:
        return {"pickle": base64.b64encode(cloudpickle.dumps(spec)).decode()}
