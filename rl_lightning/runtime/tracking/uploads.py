"""The copy of a file that leaves the machine, which lacks the secrets that the file itself keeps."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import yaml

from rl_lightning.masking import MASK, masked, without_secrets
from rl_lightning.runtime.checkpoint import KEY
from rl_lightning.yaml_text import write_yaml

_YAML = (".yaml", ".yml")
_TEXT = (*_YAML, ".json", ".toml", ".txt", ".log")
# Their names are the network's, the env's and our own.
_LEFT_ALONE = ("state_dict", "optimizer_states", KEY, "spaces", "tracking", "origin", "texts", "pretrained")


def masked_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint itself, if it holds no secret."""
    parts = {name: value if name in _LEFT_ALONE else masked(value, str(name)) for name, value in checkpoint.items()}
    parts |= {KEY: masked_checkpoint(parts[KEY])} if KEY in parts else {}
    return checkpoint if all(parts[name] is value for name, value in checkpoint.items()) else parts


@contextmanager
def masked_copy(path: Path) -> Iterator[Path]:
    """A file or a folder under its own name. A file with no secret is not copied."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name)
        if path.is_dir():
            yield shutil.copytree(path, copy, copy_function=lambda a, b: _mask(Path(a), Path(b)) or shutil.copy(a, b))
        else:
            yield copy if _mask(path, copy) else path


def _mask(path: Path, copy: Path) -> bool:
    """Writes the copy only if it differs, and says whether it did."""
    if path.suffix in _TEXT:
        text = path.read_text(encoding="utf-8", errors="surrogateescape")
        if (safe := _masked_text(text, is_yaml=path.suffix in _YAML)) != text:
            copy.write_text(safe, encoding="utf-8", errors="surrogateescape")
    elif path.suffix == ".ckpt" and zipfile.is_zipfile(path):
        checkpoint = None
        with suppress(UnpicklingError):  # Another program's.
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if isinstance(checkpoint, dict) and (parts := masked_checkpoint(checkpoint)) is not checkpoint:
            torch.save(parts, copy)
    return copy.exists()


def _masked_text(text: str, is_yaml: bool) -> str:
    with suppress(yaml.YAMLError):
        if is_yaml and (safe := masked(config := yaml.safe_load(text))) is not config:
            heading = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
            return without_secrets(heading) + write_yaml(safe)
        if is_yaml:
            return text
    return without_secrets(text, f"{MASK}@")
