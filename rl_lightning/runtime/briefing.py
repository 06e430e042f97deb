"""What a run says of itself as it starts: its spaces, network and device, and how it scales."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from textwrap import shorten
from typing import Any

import numpy as np
import torch

from rl_lightning.envs.spaces import Spaces
from rl_lightning.masking import without_secrets
from rl_lightning.policies.base import Policy
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.progress import say, short

_DESCRIPTION_TAG = "mlflow.note.content"
_WIDEST = 200


class Briefing:
    """Prints the opening lines as it is made, and keeps them as the MLflow run's description."""

    def __init__(self, model: Any, updates: int) -> None:
        self._model, trainer = model, model.trainer
        self._is_quiet = not (trainer.progress_bar_callback or find_callback(trainer, RunKeeper))
        self._lines: list[str] = []
        for tracker in trackers(trainer):
            for name, version in env_packages(trainer.datamodule.stage_envs.identities.values()).items():
                tracker.set_tag(f"env_version.{name}", version)
        self._tell(opening_lines(model, updates), self._is_quiet)

    def follow(self, is_last: bool = False) -> None:
        """Tell each decision on scaling once. A quiet Trainer hears only of what is scaled."""
        for line, scales in scaling_lines(self._model.policy, is_last).items():
            if line not in self._lines:
                self._tell([line], self._is_quiet and not scales)

    def note(self, lines: list[str]) -> None:
        self._tell(lines, is_quiet=True)

    def _tell(self, lines: list[str], is_quiet: bool) -> None:
        trainer = self._model.trainer
        self._lines += lines
        if trainer.is_global_zero and not is_quiet:
            say("\n".join(lines))
        for tracker in trackers(trainer):
            # Indented, so that Markdown shows the user's names as text.
            tracker.set_tag(_DESCRIPTION_TAG, "\n".join(f"    {line}" for line in self._lines))


def opening_lines(model: Any, updates: int) -> list[str]:
    trainer, data, spaces = model.trainer, model.trainer.datamodule, model.policy.spaces
    trained_in = data.has_training_env and data.stage_envs.identities["train"]
    source = data.stage_envs.name(trained_in) if trained_in else data.demonstrations.path
    envs = data.feed.collector.envs.num_envs * trainer.world_size if data.training_episodes else 0
    budget = f"{data.total_steps:,} steps" + f" in {counted(envs, 'env')}" * bool(envs)
    weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    device, is_compiled = trainer.strategy.root_device, any(update.compiled for update in model.updates.values())
    machine = f"cpu with {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else str(device)
    observations, rewards = spaces.normalize_observations, data.normalize_rewards
    parts = {
        "Observes": describe_observations(spaces.actor),
        **({"Critic": describe_observations(spaces.critic)} if spaces.actor.names != spaces.critic.names else {}),
        "Acts in": describe_actions(spaces),
        "Network": f"{weights:,} weights" + ", compiled" * is_compiled,
        "Device": machine + f", on each of {trainer.world_size} ranks" * (trainer.world_size > 1),
        "Budget": f"{budget}, and about {counted(updates, 'update')}" + f"; now at {model.steps:,}" * bool(model.steps),
        "Scaling": f"normalize_observations {observations}, normalize_rewards {rewards}",
    }
    title = f"{type(model).__name__} on {titled(source, data.stage_envs.identities.values())}"
    return [title, *(f"  {name:9}{shorten(text, _WIDEST)}" for name, text in parts.items())]


def titled(name: str, identities: Iterable[dict[str, Any]]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in env_packages(identities).items())
    return without_secrets(name) + f" ({versions})" * bool(versions)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_observations(spaces: Spaces) -> str:
    team, stack = spaces.team, spaces.frame_stack
    entries = "; ".join(map(str, (team.own if team else spaces.observation).entries))
    agents = f"for each of {counted(len(team), 'agent')}, " if team else ""
    return agents + entries + f", in stacks of {stack}" * (stack > 1)


def describe_actions(spaces: Spaces) -> str:
    codecs = spaces.team.actions if spaces.team else [spaces.env_action]
    text = " or ".join(dict.fromkeys(str(codec.space) for codec in codecs)) + ", with masks" * spaces.masked
    return text + f", within {spaces.relative.action_limit} of {spaces.relative.origin}" * bool(spaces.offsets)


def scaling_lines(policy: Policy, is_last: bool = False) -> dict[str, bool]:
    """The decisions that `auto` has reached, and whether each scales anything. At the last moment all are reached."""
    normalizer, rewards, lines = policy.normalizer, policy.reward_unit, {}
    if policy.spaces.normalize_observations not in (True, False, "unclipped") and (is_last or not normalizer.is_new):
        if chosen := ", ".join(places(name, mask) for name, mask in normalizer.chosen.items()):
            lines[f"Standardising what is far from unit scale: {shorten(chosen, _WIDEST)}."] = True
        elif normalizer.watched and not normalizer.is_new:
            lines["Observations are near unit scale, and stay as they are."] = False
    if rewards.unit != 1 and rewards.is_fixed:
        lines[f"It learns from rewards divided by {short(rewards.unit)}, a unit that the logs gave."] = True
    elif rewards.unit != 1 and (is_last or rewards.is_settled):
        lines[f"Rewards are far from unit scale. It learns from them divided by {short(rewards.unit)}."] = True
    elif rewards.is_settled and not rewards.is_fixed:
        lines["Rewards are near unit scale, and stay as they are."] = False
    return lines


def places(name: str, mask: np.ndarray) -> str:
    return name if mask.all() else f"{name}{np.flatnonzero(mask).tolist()}"


def env_packages(identities: Iterable[dict[str, Any]]) -> dict[str, str]:
    """The version of each installed package that the envs and their wrappers come from."""
    versions = {}
    for name in sorted({name for identity in identities for name in identity["packages"]}):
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            versions[name] = version
        with suppress(metadata.PackageNotFoundError, ValueError):
            versions[name] = metadata.version(name)
    return versions
