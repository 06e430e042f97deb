"""What an algorithm puts into a checkpoint, and takes out of one."""

import copy
import inspect
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from rl_lightning import __version__
from rl_lightning.data.demonstrations.source import saved_uses
from rl_lightning.envs.setup import EnvSetup
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.translation import Translation
from rl_lightning.errors import CheckpointError, ConfigError, NonFiniteError
from rl_lightning.naming import import_named
from rl_lightning.plain import pack, unpack
from rl_lightning.policies.reward_scaling import RewardUnit
from rl_lightning.runtime import gpus, identity
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.checkpoint import FORMAT, KEY, check_format, check_integrity, is_remote, saved_config
from rl_lightning.runtime.config import class_path, run_config
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.trust import check_trust
from rl_lightning.runtime.weights import check_weights

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import Algorithm

log = logging.getLogger(__name__)

_FINE_TUNE = "To start a new run from its weights, use --init_from or load_weights()."
# Their effect is in the saved state, which would silently win over a new value.
_FIXED_AT_THE_START = (
    "model.init_args.std_mode",
    "model.init_args.initial_std",
    "model.init_args.initial_entropy_coef",
    "model.init_args.noise_type",
    "model.init_args.n_action_steps",
    "model.init_args.teacher",
    "model.init_args.pretrained_lr_scale",
    "data.seed",
    "data.game.frozen",
    "data.game.pool_size",
    "data.demo_prefill",
    "data.clip_rewards",
    "data.buffer.init_args.seed",
)


def record_of(model: "Algorithm", config: dict[str, Any]) -> dict[str, Any]:
    """Our part of a checkpoint, as far as it needs no Trainer."""
    return {
        "format": FORMAT,
        "version": __version__,
        "config": config,
        "spaces": model.policy.spaces.describe(),
        "steps": model.steps,
        "trained_on": model.trained_on,
        "origin": identity.for_checkpoint(model.origin),
        "fire_start": model.policy.env_setup.fire_start,
        "wrapper_statistics": pack(model.policy.env_setup.statistics),
        "episode_uses": model.episode_uses,
        "reward_unit": asdict(model.policy.reward_unit),
        "padding": model.policy.padding,
        "pretrained": model.image_model and model.image_model.description,
        "texts": model.policy.texts.state_dict(),
    }


def save(model: "Algorithm", checkpoint: dict[str, Any]) -> None:
    _refuse_non_finite(model, checkpoint)
    config = run_config(model)
    record = checkpoint[KEY] = record_of(model, config)
    if keeper := find_callback(model.trainer, RunKeeper):
        record["chosen_by"] = keeper.best.record()
    checkpoint["hyper_parameters"] = config["model"]["init_args"]
    # The step count is all that a resumed loop needs, and Lightning's own counters can repeat or skip a batch.
    checkpoint["epoch"] = 0
    del checkpoint["loops"]
    for tracker in trackers(model.trainer)[:1]:
        record["tracking"] = tracker.state_dict()


def _refuse_non_finite(model: "Algorithm", checkpoint: dict[str, Any]) -> None:
    """A loss is checked before its update, so the last update of a round can still overflow a weight."""
    moments = [each for optimizer in checkpoint.get("optimizer_states", ()) for each in optimizer["state"].values()]
    tensors = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    tensors += [(f"The optimiser's {name}", value) for each in moments for name, value in each.items()]
    for name, value in tensors:
        if torch.is_tensor(value) and not value.isfinite().all():
            raise NonFiniteError(
                f"{name} is NaN or infinite at step {model.steps:,}, so nothing is saved. "
                "Resume from the last checkpoint with a lower lr, or normalise observations and rewards."
            )


def callback_settings(trainer: Any) -> dict[str, dict[str, Any]]:
    """The plain arguments that each callback had when it was first asked, before a run could move them."""
    for callback in trainer.callbacks:
        values = {name: vars(callback).get(name) for name in inspect.signature(type(callback).__init__).parameters}
        plain = {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
        vars(callback).setdefault("_first_settings", plain)
    return {callback.state_key: callback._first_settings for callback in trainer.callbacks}


def _let_new_settings_win(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """A callback may save a setting with its state, as EarlyStopping does its patience."""
    before, now = checkpoint[KEY]["run"].get("callbacks", {}), callback_settings(trainer)
    for callback in trainer.callbacks:
        key = callback.state_key
        # ModelCheckpoint compares its saved settings itself.
        state = {} if isinstance(callback, Checkpoint) else checkpoint.get("callbacks", {}).get(key, {})
        for name, value in now[key].items():
            if name in state and (isinstance(callback, EarlyStopping) or before.get(key, {}).get(name, value) != value):
                state[name] = getattr(callback, name)


def restore(model: "Algorithm", checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Ready the model for the checkpoint's weights. For a fit, also return what to resume this rank from."""
    trainer: Any = model.trainer
    check_format(checkpoint, str(trainer.ckpt_path))
    record, resuming = checkpoint[KEY], trainer.state.fn == "fit"
    saved_name = record["config"]["model"]["class_path"].rpartition(".")[2]
    if resuming and saved_name not in (cls.__name__ for cls in type(model).__mro__):
        raise CheckpointError(f"{trainer.ckpt_path} holds a run of {saved_name}. Resume it with one. {_FINE_TUNE}")
    _build_as_saved(model, Spaces.rebuild(record["spaces"]), resuming)
    check_weights(model, checkpoint)
    restore_history(model, checkpoint)
    model.origin["file"] = Path(trainer.ckpt_path).name
    for tracker in trackers(trainer)[:1] if "tracking" in record else ():
        tracker.load_state_dict(record["tracking"])
        if not resuming:
            tracker.introduce(*identity.introduction(record))
    return _run_to_resume(model, checkpoint) if resuming else {}


def _build_as_saved(model: "Algorithm", spaces: Spaces, resuming: bool) -> None:
    """The networks were built for the env before the checkpoint was opened, and its spaces may differ harmlessly."""
    data, built = model.trainer.datamodule, model.policy.spaces  # type: ignore[attr-defined]
    data.observe_as(spaces)
    check_spaces(spaces, model.adapt_spaces(data.spaces), training=resuming)
    is_scaled_alike = spaces.normalize_observations == built.normalize_observations
    is_scaled_alike &= set(spaces.observation.entries) == set(built.observation.entries)
    is_scaled_alike &= (spaces.actor_keys, spaces.critic_keys) == (built.actor_keys, built.critic_keys)
    if (spaces.difference(built) or not is_scaled_alike) if resuming else spaces.describe() != built.describe():
        model.build_for(spaces)
        model.call_own_hook("configure_model")


def _run_to_resume(model: "Algorithm", checkpoint: dict[str, Any]) -> dict[str, Any]:
    trainer: Any = model.trainer
    record = checkpoint[KEY]
    if "run" not in record:
        raise CheckpointError(f"{trainer.ckpt_path} holds only a policy, so resume from last.ckpt. {_FINE_TUNE}")
    trainer.datamodule.supply.keep_scaling(record["config"]["data"])
    _refuse_changes_that_cannot_act(record["config"], config := run_config(model))
    identity.note_unchanged(model.origin, record["config"], config)
    if not is_remote(trainer.ckpt_path):
        check_integrity(trainer.ckpt_path)
    run = record["run"]
    if trainer.is_global_zero:
        _warn_if_inexact(trainer, run)
    _let_new_settings_win(trainer, checkpoint)
    # Whatever the run kept of the file would hold it mapped, and so on the disk, when the next save replaces it.
    checkpoint.update({name: copy.deepcopy(checkpoint.get(name)) for name in ("optimizer_states", "callbacks")})
    own = run["ranks"][trainer.global_rank % len(run["ranks"])]
    if subclass_state := {key: own["data"][key] for key in own["data"].keys() - {"seed", "steps", "feed"}}:
        # 0.1.0 kept the `state_dict` of a DataModule's subclass here.
        checkpoint[type(trainer.datamodule).__qualname__] = subclass_state
    # An added rank starts from a copy of another's envs and buffer, and must not copy its random numbers too.
    random = copy.deepcopy(own["random"]) if trainer.global_rank < len(run["ranks"]) else None
    return {"changed": {}, "owes_validation": False} | run | {"ranks": None, "data": own["data"], "random": random}


def _warn_if_inexact(trainer: Any, run: dict[str, Any]) -> None:
    if run.get("is_torn"):
        log.warning("%s was saved in the middle of a round. The run continues, but not exactly.", trainer.ckpt_path)
    before, now = (len(run["ranks"]), run["threads"]), (trainer.world_size, torch.get_num_threads())
    if before != now:
        log.warning(
            "The run had %d ranks of %d threads, and has %d of %d. It continues, but not exactly.", *before, *now
        )
    if doubt := gpus.why_inexact(run.get("arithmetic"), gpus.arithmetic(trainer.strategy.root_device)):
        log.warning(f"The run continues, but not exactly: {doubt}.")


def restore_history(model: "Algorithm", checkpoint: dict[str, Any]) -> None:
    model.steps, model.trained_on, model.is_blank = checkpoint[KEY]["steps"], checkpoint[KEY]["trained_on"], False
    model.origin = identity.origin_of(checkpoint[KEY]) | {"file": ""}
    fires = checkpoint[KEY].get("fire_start", False)
    data, statistics = checkpoint[KEY]["config"].get("data", {}), unpack(checkpoint[KEY].get("wrapper_statistics", []))
    model.policy.env_setup = EnvSetup(data.get("action_repeat", 1), data.get("atari", False), statistics, fires)
    model.episode_uses = saved_uses(checkpoint[KEY])
    model.policy.padding = unpack(checkpoint[KEY].get("padding", {}))
    if "texts" in checkpoint[KEY]:
        model.policy.texts.load_state_dict(checkpoint[KEY]["texts"])
    # Values that were learned from raw rewards stay in those, as in 0.1.0. Those of a running scale have no unit.
    saved = checkpoint[KEY].get("reward_unit", {"is_fixed": True})
    if data.get("normalize_rewards") is True:
        saved = {"deviation": None} | saved | {"is_fixed": False}
    model.policy.reward_unit = RewardUnit(**saved)


def _refuse_changes_that_cannot_act(saved: dict[str, Any], now: dict[str, Any]) -> None:
    for key in _FIXED_AT_THE_START:
        before: Any = saved
        after: Any = now
        for name in key.split("."):
            before, after = (before or {}).get(name), (after or {}).get(name)
        if before != after:
            raise ConfigError(
                f"{key.replace('.init_args', '')} was {before} when the run began, and cannot become {after} now. "
                f"Keep it. {_FINE_TUNE}"
            )


def check_spaces(policy: Spaces, env: Spaces, training: bool) -> None:
    """For evaluation, the policy brings its own frame stacking, normalisation and offsets."""
    Translation(policy, env).check(acting=not training)
    for name in ("masked", "frame_stack", "normalize_observations", "relative", "sides") if training else ():
        if getattr(env, name) not in ("auto", getattr(policy, name)):
            raise ConfigError(
                f"The policy was built with {name}={getattr(policy, name)}, but the data has {getattr(env, name)}. "
                "Keep it as it was, or train a new model."
            )


def instantiate(
    cls: type["Algorithm"],
    checkpoint: dict[str, Any],
    trust: bool,
    overrides: dict[str, Any],
    mend: str = "open it with trust=True",
) -> Any:
    """The checkpoint's model, unbuilt. A caller who names its class, or replaces its encoder, need not trust it."""
    model = saved_config(checkpoint)["model"]
    arguments = {name: value for name, value in model["init_args"].items() if name not in overrides}
    is_named = model["class_path"].rpartition(".")[2] == cls.__name__ or model["class_path"] == class_path(cls)
    if not trust:
        named = [model["class_path"]] * is_named
        check_trust({"model": model | {"init_args": arguments}}, named, "The checkpoint", mend)
    saved_class = cls if is_named else import_named(model["class_path"], "algorithm")
    if isinstance(saved_class, type) and issubclass(saved_class, cls):
        cls = saved_class
    elif not (isinstance(saved_class, type) and issubclass(cls, saved_class)):
        raise CheckpointError(f"The checkpoint holds a {model['class_path']}, not a {cls.__name__}. Open it as one.")
    return cls(**arguments, **overrides)
