"""What is recorded about a run, as plain data in the form that MLflow accepts."""

import json
import platform
import re
import subprocess
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rl_lightning import __version__
from rl_lightning.describing import digest
from rl_lightning.masking import masked, without_secrets

MAX_NAME_LENGTH = 240  # MLflow allows 250, which leaves room for a prefix.
MAX_VALUE_LENGTH = 6000
RECORD_PART_LENGTH = 5000  # What every store takes in a tag.
PACKAGES = (
    *("torch", "lightning", "gymnasium", "numpy", "torchmetrics", "mlflow"),
    *("pettingzoo", "mujoco", "ale-py", "box2d"),
)


@dataclass
class Run:
    """Enough to find a run in a store or to create it. `key` is ours, known before any store answers.

    Attributes:
        experiment_id: It stands in for the experiment's name, and `offered_id` is a run that a launcher made.
        is_continued: It may exist already, in any experiment.
        params: With `tags`, what the stored run is given if it lacks them, as the successor of a deleted one does.
    """

    key: str
    experiment: str
    name: str | None = None
    run_id: str | None = None
    start_time: int | None = None
    experiment_id: str | None = None
    offered_id: str | None = None
    is_continued: bool = False
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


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


def distinct_name(name: str) -> str:
    """For a name whose clean form is another's already."""
    return f"{clean_name(name)[: MAX_NAME_LENGTH - 9]}_{digest(name)}"


def leaves(
    values: Mapping[Any, Any] | Namespace, found: set[str] | None = None, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Nested mappings as text under dotted names, less Lightning's private entries. Secrets go into `found`."""
    for name, value in (vars(values) if isinstance(values, Namespace) else values).items():
        if name in ("_instantiator", "_class_path"):
            continue
        value = masked(vars(value) if isinstance(value, Namespace) else value, str(name), found)
        if isinstance(value, Mapping) and value:
            yield from leaves(value, found, f"{prefix}{name}.")
        else:
            # An address in a repr would look like a change on every resume.
            text = re.sub(r" at 0x[0-9a-fA-F]+", "", str(getattr(value, "__qualname__", value)))
            yield f"{prefix}{name}", without_secrets(text.encode(errors="replace").decode())


def flatten(values: Mapping[Any, Any] | Namespace, found: set[str] | None = None) -> dict[str, str]:
    """The `leaves`, in names and lengths that MLflow takes."""
    return {clean_name(name): text[:MAX_VALUE_LENGTH] for name, text in leaves(values, found)}


def record_tags(name: str, record: Mapping[str, Any]) -> dict[str, str]:
    """As JSON, which goes on in `name/1`, `name/2` and so on where one tag cannot hold it."""
    text = json.dumps(record)
    parts = [text[start : start + RECORD_PART_LENGTH] for start in range(0, len(text), RECORD_PART_LENGTH)]
    return {f"{name}/{number}" if number else name: part for number, part in enumerate(parts)}


def read_record(name: str, tags: Mapping[str, str]) -> dict[str, Any] | None:
    """None for one that is absent, or whose end has not arrived."""
    parts = [tags.get(name, "")]
    while part := tags.get(f"{name}/{len(parts)}"):
        parts.append(part)
    with suppress(ValueError):
        # Parts of an earlier and longer record may follow it.
        return json.JSONDecoder().raw_decode("".join(parts))[0]
    return None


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
