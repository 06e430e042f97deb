"""A resolved config: plain data, with a recipe wherever an object is to be built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException

from rl_lightning.errors import ConfigError, RLLightningError


@dataclass
class Call:
    """A call that has been checked against its signature, but not yet made.

    Attributes:
        key: Its dotted place in the config.
        class_path: The class's import path, where the config chose the class.
        origins: Where each argument was set.
    """

    function: Callable[..., Any]
    key: str
    arguments: dict[str, Any] = field(default_factory=dict)
    class_path: str | None = None
    origins: dict[str, str] = field(default_factory=dict)

    def make(self, **more: Any) -> Any:
        arguments = build(self.arguments)
        try:
            return self.function(**arguments, **more)
        except ConfigError as error:
            # Range checks open with the argument's name, which leads to the line that set it.
            if origin := self.origins.get(str(error).partition(" ")[0]):
                raise ConfigError(f"{origin}: {error}") from None
            raise
        except RLLightningError:
            raise
        except (MisconfigurationException, ModuleNotFoundError, TypeError, ValueError) as error:
            if _raised_by_lightning(error):
                reason = str(error).partition("\n")[0]
                raise ConfigError(f"{self.key or 'trainer'}: {reason}") from None
            raise


def _raised_by_lightning(error: Exception) -> bool:
    """Lightning refuses arguments with built-in exceptions, which from any other code would be bugs."""
    trace = error.__traceback__
    assert trace is not None
    while trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame.f_globals["__name__"].startswith("lightning.")


@dataclass
class Converted:
    """A value such as a path, an enum or a callable, with the plain data that it came from."""

    data: Any
    result: Any


def plain(node: Any) -> Any:
    """The config as YAML and checkpoints hold it."""
    if isinstance(node, Call):
        arguments = plain(node.arguments)
        return {"class_path": node.class_path, "init_args": arguments} if node.class_path else arguments
    if isinstance(node, Converted):
        return node.data
    if isinstance(node, dict):
        return {key: plain(item) for key, item in node.items()}
    return [plain(item) for item in node] if isinstance(node, list | tuple) else node


def build(node: Any) -> Any:
    if isinstance(node, Call):
        return node.make()
    if isinstance(node, Converted):
        return node.result
    if isinstance(node, dict):
        return {key: build(item) for key, item in node.items()}
    return type(node)(map(build, node)) if isinstance(node, list | tuple) else node
