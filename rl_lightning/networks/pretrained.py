"""Pretrained models from the Hugging Face Hub or a folder, taken as data.

Only JSON and safetensors are read. Their config chooses among the classes that the caller lists and sets those
classes' own sizes, so neither a repository nor a checkpoint can have code imported or fetched.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.errors import ConfigError, RLLightningError, first_line
from rl_lightning.naming import import_extra

WEIGHT_FILES = (".safetensors", ".pth", ".pt", ".bin")


class Source:
    """A folder, or `owner/name[@revision]` on the hub. `argument` is the one that named it."""

    def __init__(self, name: str, argument: str) -> None:
        self.name, self.argument, self.path = name, argument, Path(name).expanduser()

    def text(self, file: str) -> str:
        with self.reading():
            return self._locate(file).read_text(encoding="utf-8-sig")

    def settings(self, file: str, is_needed: bool = True) -> dict[str, Any]:
        with self.reading():
            try:
                return dict(json.loads(self._locate(file).read_bytes()))
            except FileNotFoundError:
                if is_needed:
                    raise
                return {}

    def weights(self) -> dict[str, Tensor]:
        """It may also be the one file. One from `torch.save` is read without its pickled objects."""
        with self.reading():
            if self.path.suffix in WEIGHT_FILES[1:]:
                return torch.load(self.path, map_location="cpu", weights_only=True)
            file = self.path if self.path.suffix == ".safetensors" else self._locate("model.safetensors")
            return import_extra("safetensors.torch", "pretrained", self.argument).load_file(file)

    def _locate(self, file: str) -> Path:
        if self.path.exists() or self.path.is_absolute() or self.name.startswith("."):
            return self.path / file
        hub = import_extra("huggingface_hub", "pretrained", self.argument)
        repository, _, revision = self.name.partition("@")
        try:
            return Path(hub.hf_hub_download(repository, file, revision=revision or None))
        except hub.errors.EntryNotFoundError as error:
            # One that is only out of reach must not pass for one that the model lacks.
            if isinstance(error, hub.errors.LocalEntryNotFoundError):
                raise ConnectionError("the hub is out of reach, and its cache has no copy") from None
            raise FileNotFoundError(f"it has no {file}") from None

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except RLLightningError:
            raise
        except Exception as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise ConfigError(
                f"Cannot read the {self.argument} model {self.name}: {cause}. "
                "Give a hub model's id, or a folder with its files."
            ) from None


def own_settings(config: Mapping[str, Any], classes: Mapping[str, str], argument: str) -> dict[str, Any]:
    """A config's `model_type`, and the plain values that its class adds to those of all models."""
    own = _fields(_model_class(config, classes, argument).config_class) - _fields(_transformers().PreTrainedConfig)
    return {name: value for name, value in config.items() if name in own | {"model_type"} and _is_plain(value)}


def make_model(
    config: Mapping[str, Any], classes: Mapping[str, str], argument: str, weights: dict[str, Tensor] | None = None
) -> Any:
    """In float32, with no dropout and no pooling layer. `classes` names the class for each `model_type`."""
    kind, settings = _model_class(config, classes, argument), own_settings(config, classes, argument)
    del settings["model_type"]
    settings |= {name: 0.0 for name in _fields(kind.config_class) if "dropout" in name or name == "drop_path_rate"}
    # DINOv3 would shake its positions in training.
    settings |= {name: None for name in _fields(kind.config_class) if name.startswith("pos_embed_")}
    with _quietly(), torch.device("cpu"), torch.random.fork_rng([]), torch.inference_mode(False):
        if weights is None:
            return _without_pooler(kind(kind.config_class(**settings)).float())
        model, report = kind.from_pretrained(
            None,
            config=kind.config_class(**settings),
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
        )
    if missing := sorted(_without_pooler(model).state_dict().keys() & report["missing_keys"]):
        raise ConfigError(f"The {argument} model's weights lack {missing[0]}. Give those that go with its config.")
    return model


def _without_pooler(model: nn.Module) -> nn.Module:
    """Nothing reads it, and many repositories hold no weights for it."""
    if (pooler := getattr(model, "pooler", None)) is not None and any(True for _ in pooler.parameters()):
        model.pooler = None  # type: ignore[assignment]
    return model


def _model_class(config: Mapping[str, Any], classes: Mapping[str, str], argument: str) -> Any:
    if (kind := str(config.get("model_type"))) not in classes:
        raise ConfigError(f"The {argument} model is of type {kind}. Choose one of the types {', '.join(classes)}.")
    return getattr(_transformers(argument), classes[kind])


def _transformers(argument: str = "This") -> Any:
    return import_extra("transformers", "pretrained", argument)


def _fields(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, int | float | str | None)


@contextmanager
def _quietly() -> Iterator[None]:
    """Loading draws a progress bar, and lists the heads that go unused."""
    logs = _transformers().logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()
