"""The checkpoint file: its format version, and how it is read and written."""

import copy
import math
import os
import pickle
import shlex
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.errors import CheckpointError

# Our part of Lightning's checkpoint is under this key; docs/checkpoints.md describes it.
KEY = "rl_lightning"
FORMAT = 2
# Where a student's checkpoint keeps its teacher's.
TEACHER = "teacher_checkpoint"
TRAINING_ONLY = ("callbacks", "optimizer_states", TEACHER)
# A file in every archive that Stable-Baselines3 saves.
SB3_MARK = "_stable_baselines3_version"


def read_checkpoint(path: str | PathLike[str]) -> dict[str, Any]:
    """Open a checkpoint as data. It is memory-mapped, so what is not used, such as a buffer, is never read."""
    path = Path(path)
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder. Name a checkpoint in it, such as {path / 'last.ckpt'}.")
    try:
        with path.open("rb") as file:
            is_archive = b"PK\x03\x04".startswith(file.read(4))
    except OSError as error:
        raise CheckpointError(f"Cannot open the checkpoint {path}: {error.strerror}. Check the path.") from None
    if not is_archive:
        raise CheckpointError(f"{path} is not an rl-lightning checkpoint, nor any file that torch.save writes.")
    if not zipfile.is_zipfile(path):
        raise CheckpointError(f"{path} is truncated: its end is missing. Copy it again, or use another checkpoint.")
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.endswith(SB3_MARK) for name in archive.namelist()):
            command = f"rl-lightning convert {shlex.quote(str(path))} --output model.ckpt"
            raise CheckpointError(f"{path} is a Stable-Baselines3 model. Make it a checkpoint with `{command}`.")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Windows cannot replace a file that is mapped.
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is not an rl-lightning checkpoint: it holds Python objects, and opening those could run code."
        ) from None
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged, or is not an rl-lightning checkpoint ({str(error).splitlines()[0]:.120})."
        ) from None
    check_format(checkpoint, str(path))
    weights = {
        value.untyped_storage().data_ptr() for value in checkpoint["state_dict"].values() if torch.is_tensor(value)
    }
    check_integrity(path, tensors=len(weights))
    return checkpoint


def check_integrity(path: str | PathLike[str], tensors: float = math.inf) -> None:
    """Compare the checksums, which torch writes and never reads, of the first `tensors`: the weights come first."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            number = member.filename.rpartition("/")[2]
            if member.CRC and not (number.isdigit() and int(number) >= tensors):
                try:
                    with archive.open(member) as file:
                        while file.read(2**20):
                            pass
                except zipfile.BadZipFile:
                    raise CheckpointError(f"{path} is damaged: a checksum fails. Use another copy.") from None


def check_format(checkpoint: Any, name: str) -> None:
    record = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise CheckpointError(f"{name} is not an rl-lightning checkpoint: another program wrote it.")
    if record["format"] > FORMAT:
        raise CheckpointError(
            f"{name} has format {record['format']}, from the newer rl-lightning {record.get('version')}. This one "
            f"reads up to format {FORMAT}. Upgrade rl-lightning."
        )
    if missing := ({"config", "spaces", "steps"} - record.keys()) | ({"state_dict"} - checkpoint.keys()):
        raise CheckpointError(f"{name} is damaged: it lacks {', '.join(sorted(missing))}. Use another copy.")


def saved_config(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The run's config, as the command line takes it."""
    config = copy.deepcopy(checkpoint[KEY]["config"])
    # 0.1.0 saved what a stock LightningCLI adds to the hyperparameters.
    for name in ("_class_path", "_instantiator"):
        config["model"]["init_args"].pop(name, None)
    # In 0.1.0, which saved no `episode_uses`, PushT stopped on success by default.
    data = config.get("data", {})
    for env, arguments in (("env", "env_kwargs"), ("eval_env", "eval_env_kwargs")):
        if data.get(env) == "pusht" and "episode_uses" not in checkpoint[KEY]:
            data[arguments] = {"stop_on_success": True} | (data.get(arguments) or {})
    return config


def policy_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy of what rebuilds the policy. It names no env and no tracking store, whose arguments may hold secrets."""
    record, config = checkpoint[KEY], checkpoint[KEY]["config"]
    data = {name: value for name, value in config.get("data", {}).items() if isinstance(value, int)}
    record = {name: value for name, value in record.items() if name not in ("run", "tracking", "origin")}
    kept = {name: value for name, value in checkpoint.items() if name not in TRAINING_ONLY}
    return copy.deepcopy(kept | {KEY: record | {"config": {"model": config["model"], "data": data}}})


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Have `write` fill a binary file beside `path`, and put that in its place only once it is on the disk."""
    # One name, not a random one, so that what a killed run leaves behind is overwritten by the next save.
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as an error of its own, raised while it handles the system's.
        cause = next((e.strerror for e in (error, error.__context__) if isinstance(e, OSError)), None) or error
        kept = " The previous file is intact." if os.path.isfile(path) else ""
        raise CheckpointError(f"Cannot write {path}: {cause}. Make room or allow writing there.{kept}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own builds the whole file in memory, moves it across file systems, and hides a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_remote(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        if unsafe := _first_unsafe(checkpoint, "checkpoint"):
            raise CheckpointError(
                f"{unsafe}, so {path} could never be opened as data. Save tensors, numbers, text, lists and dicts."
            )
        write_atomically(Path(path), lambda file: torch.save(checkpoint, file))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if is_remote(path) or weights_only is False:
            return super().load_checkpoint(path, "cpu", weights_only=weights_only is not False)  # type: ignore[arg-type]
        return read_checkpoint(path)


def is_remote(path: Any) -> bool:
    return "://" in str(path)


def _first_unsafe(value: Any, place: str) -> str | None:
    """Saving such a value succeeds, and only loading it fails: by then the run is lost."""
    if type(value).__name__ in ("dict", "OrderedDict", "Counter"):
        children = [
            *((f"A key of {place}", key) for key in value),
            *((f"{place}[{k!r}]", v) for k, v in value.items()),
        ]
    elif type(value) in (list, tuple, set):
        children = [(f"{place}[{i}]", item) for i, item in enumerate(value) if type(item) not in (int, float)]
    elif (
        value is None
        or type(value) in (bool, int, float, complex, str)
        or (type(value) is bytes and value)
        or isinstance(value, torch.Tensor | torch.Size | torch.dtype | torch.device)
    ):
        return None
    else:
        allowed = type(value) in torch.serialization.get_safe_globals()
        return None if allowed else f"{place} is a {type(value).__name__}"
    return next(filter(None, (_first_unsafe(child, name) for name, child in children)), None)
