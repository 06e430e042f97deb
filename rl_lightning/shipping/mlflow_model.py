"""A policy as an MLflow model. Logged models import this module by name, so it must stay where it is."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_lightning import __version__
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import ConfigError, ExportError, NonFiniteError
from rl_lightning.masking import masked
from rl_lightning.networks.backbones import TransformersBackbone
from rl_lightning.runtime.checkpoint import KEY, TRAINING_ONLY, read_checkpoint
from rl_lightning.runtime.tracking import MLflowLogger
from rl_lightning.runtime.tracking.store import describe, run_with_key
from rl_lightning.runtime.tracking.uploads import masked_checkpoint
from rl_lightning.shipping.check import check_against_policy
from rl_lightning.shipping.flat import MOVER, FlatPolicy

_CHECKPOINT, _SETTINGS = "policy.ckpt", "settings.json"


class ServedPolicy:
    """What `mlflow.pyfunc.load_model` wraps. With one input, `predict` takes and gives arrays, and otherwise dicts."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / _SETTINGS).read_text(encoding="utf-8"))
        model = Algorithm.load_from_checkpoint(folder / _CHECKPOINT, trust=settings["trust"], **settings["overrides"])
        self.flat = FlatPolicy(model.policy).eval()
        self._inputs = self.flat.blank_inputs(1)
        self.needs_transformers = bool(model.policy.texts.encoder) or any(
            isinstance(each, TransformersBackbone) for each in model.modules()
        )

    def run(self, inputs: Columns) -> Columns:
        flat, given = self.flat, {name: np.array(inputs[name], like.dtype) for name, like in self._inputs.items()}
        if team := flat.spaces.team:
            if flat.spaces.takes_turns and not np.isin(given[MOVER], range(len(team))).all():
                raise ConfigError(f"{MOVER} must be the mover's index among {team.agents!s:.200}.")
            flat.policy.require_learned(np.flatnonzero(flat.alive(given).any(0)).tolist())
        flat.refuse_unknown_choices(given)
        given = flat.with_vectors(given)
        _refuse_non_finite({name: value[flat.rows_read(name, given)] for name, value in given.items()}, "Send numbers")
        with torch.inference_mode():
            outputs = {name: value.numpy() for name, value in flat(given).items()}
        _refuse_non_finite(outputs, "Check the scale of the inputs")
        return outputs

    def predict(self, data: Any, params: Any = None) -> Any:
        is_named = len(self._inputs) > 1 or isinstance(data, Mapping)
        return _unnamed_if_alone(self.run(data if is_named else dict.fromkeys(self._inputs, data)))

    def as_served(self, inputs: Columns) -> Any:
        """MLflow refuses any dtype but the signature's, so observations keep the env's own."""
        dtypes = {
            agent.observation_name(entry): leaf.dtype
            for agent in self.flat.agents.values()
            for entry, (_, leaf) in zip(agent.observation.entries, trees.leaves(agent.observation.space), strict=True)
        }
        served = {name: value.astype(dtypes.get(name, value.dtype)) for name, value in inputs.items()}
        # Given a name, MLflow picks the actor's input out of a whole observation.
        return served if self.flat.spaces.actor_keys else _unnamed_if_alone(served)


def _refuse_non_finite(columns: Columns, mend: str) -> None:
    for name, value in columns.items():
        if not np.isfinite(value).all():
            raise NonFiniteError(f"{name} holds NaN or infinity, so no action is given. {mend}.")


def _unnamed_if_alone(columns: Columns) -> Any:
    return columns if len(columns) > 1 else next(iter(columns.values()))


def _load_pyfunc(data_path: str) -> ServedPolicy:
    return ServedPolicy(Path(data_path))


def log_policy(
    ckpt_path: str | PathLike[str], register: str | None = None, trust: bool = False, **overrides: Any
) -> str:
    """Log a checkpoint's policy as a model of its MLflow run. Returns the URI for `mlflow.pyfunc.load_model`.

    Args:
        ckpt_path: Any checkpoint of a run.
        register: Also make it a new version of this name in the model registry.
        trust: Import and run the code that the checkpoint names, here and wherever the model is loaded.
        overrides: The algorithm's arguments, such as `sampling_steps`. They replace the checkpoint's.
    """
    return log_checkpoint(read_checkpoint(ckpt_path), register, trust, overrides)


def log_checkpoint(checkpoint: dict[str, Any], register: str | None, trust: bool, overrides: dict[str, Any]) -> str:
    tracker = MLflowLogger()
    if "tracking" in checkpoint[KEY]:
        tracker.load_state_dict(checkpoint[KEY]["tracking"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = _save(masked_checkpoint(checkpoint), Path(scratch), trust, masked(overrides))
        try:
            return _upload(folder, tracker, register, checkpoint[KEY]["steps"])
        except Exception as error:
            raise ExportError(f"MLflow at {tracker.store} did not take the model: {describe(error)}.") from error


def _save(checkpoint: dict[str, Any], scratch: Path, trust: bool, overrides: dict[str, Any]) -> Path:
    import mlflow.pyfunc
    from mlflow.models import infer_signature

    data, folder = scratch / "policy", scratch / "model"
    data.mkdir()
    record = {name: value for name, value in checkpoint[KEY].items() if name not in ("run", "tracking")}
    kept = {name: value for name, value in checkpoint.items() if name not in TRAINING_ONLY}
    torch.save(kept | {KEY: record}, data / _CHECKPOINT)
    try:
        (data / _SETTINGS).write_text(json.dumps({"trust": trust, "overrides": overrides}), encoding="utf-8")
    except TypeError as error:
        raise ConfigError(f"An override cannot be saved with the model ({error}). Give plain values.") from None
    served = ServedPolicy(data)
    check_against_policy(served.flat, served.run)
    example = served.as_served(served.flat.blank_inputs(1))
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    # Not this package by name: an index may hold a stranger's under it.
    pinned = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "lightning", "gymnasium")]
    pinned += [f"transformers=={version('transformers')}"] if served.needs_transformers else []
    # MLflow would add the working directory's pyproject.toml and uv.lock.
    with _variable("MLFLOW_UV_AUTO_DETECT", "false"):
        mlflow.pyfunc.save_model(
            folder,
            loader_module=__name__,
            data_path=str(data),
            signature=infer_signature(example, served.predict(example)),
            pip_requirements=pinned,
            metadata={"rl_lightning": __version__} | served.flat.metadata(),
        )
    return folder


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _upload(folder: Path, tracker: MLflowLogger, register: str | None, steps: int) -> str:
    """Through a client, since `mlflow.pyfunc.log_model` works on the process's active run and store."""
    from mlflow import MlflowException

    store, client = tracker.store, tracker.store.connect()
    if run := run_with_key(client, str(tracker.state_dict()["key"])):
        experiment, run_id = run.info.experiment_id, run.info.run_id
    else:
        experiment, run_id = store.experiment_id(client, tracker.experiment_name, tracker.experiment_id), None
    model = client.create_logged_model(experiment, "policy", run_id, params={"step": str(steps)})
    if place := store.unserved(model.artifact_location):
        shutil.copytree(folder, place, dirs_exist_ok=True)
    else:
        client.log_model_artifacts(model.model_id, str(folder))
    client.finalize_logged_model(model.model_id, "READY")
    if run_id:
        from mlflow.entities import LoggedModelOutput

        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, steps)])
    if register is None:
        return model.model_uri
    try:
        client.create_registered_model(register)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    registered = client.create_model_version(register, model.artifact_location, run_id, model_id=model.model_id)
    return f"models:/{register}/{registered.version}"
