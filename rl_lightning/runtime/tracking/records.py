"""What is recorded about a run, as plain data in the form that MLflow accepts."""

import platform
import re
import subprocess
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rl_lightning import __version__
from rl_lightning.runtime.tracking.store import without_secrets

MAX_NAME_LENGTH = 240  # MLflow allows 250, which leaves room for a prefix.
MAX_VALUE_LENGTH = 6000
PACKAGES = (
    *("torch", "lightning", "gymnasium", "numpy", "torchmetrics", "mlflow"),
    *("pettingzoo", "mujoco", "ale-py", "box2d"),
)


@dataclass
class Run:
    """Enough to find a run in a store or to create it. `key` is ours, known before any store answers."""

    key: str
    experiment: str
    name: str | None = None
    run_id: str | None = None
    start_time: int | None = None


@dataclass
class Batch:
    """Changes to one run. Sending them twice is harmless. Times are in milliseconds."""

    params: list[tuple[str, str]] = field(default_factory=list)
    tags: list[tuple[str, str]] = field(default_factory=list)
    provenance: list[tuple[str, str]] = field(default_factory=list)
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)  # name, value, time, step
    statuses: list[tuple[str, int, bool]] = field(default_factory=list)  # status, time, from training
    artifacts: list[tuple[str, str | None]] = field(default_factory=list)  # file, folder in the run

    def extend(self, other: "Batch") -> None:
        for kind, items in vars(other).items():
            getattr(self, kind).extend(items)


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    """The nearest name that MLflow takes on every platform: a normal relative path, of few characters."""
    parts = re.sub(r"[^\w/.\- ]", "_", name)[:MAX_NAME_LENGTH].split("/")
    return re.sub(r"^\.\.", "__", "/".join(part for part in parts if part.strip("."))) or "_"


def flatten(values: Mapping[Any, Any] | Namespace, prefix: str = "") -> dict[str, str]:
    """Nested mappings as text under dotted names, less Lightning's private entries and any credentials."""
    flat = {}
    for name, value in (vars(values) if isinstance(values, Namespace) else values).items():
        if name in ("_instantiator", "_class_path"):
            continue
        if isinstance(value, Namespace) or (isinstance(value, Mapping) and value):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            # An address in a repr would look like a change on every resume.
            text = re.sub(r" at 0x[0-9a-fA-F]+", "", str(getattr(value, "__qualname__", value)))
            printable = text[:MAX_VALUE_LENGTH].encode(errors="replace").decode()
            flat[clean_name(f"{prefix}{name}")] = without_secrets(printable)
    return flat


def provenance(folder: Path) -> dict[str, str]:
    """Versions of Python and the packages that shape a result, and the state of `folder`'s git repository."""
    tags = {"version.python": platform.python_version(), "version.rl-lightning": __version__}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            tags[f"version.{package}"] = version(package)

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=5).stdout.strip()

    with suppress(OSError, subprocess.SubprocessError):
        tags["mlflow.source.git.commit"] = git("rev-parse", "HEAD").decode()
        # MLflow's page shows the commit only beside a source.
        tags["mlflow.source.name"], tags["mlflow.source.type"] = "rl-lightning", "LOCAL"
        changes = git("status", "--porcelain", "--untracked-files=no")
        tags["mlflow.source.git.dirty"] = "true" if changes else "false"
    return tags
