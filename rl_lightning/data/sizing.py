"""Whether what an algorithm declared suits the run's budget and the machine's memory."""

import logging
import math
from dataclasses import replace

from rl_lightning import ranks
from rl_lightning.data.buffers import ReplayBuffer
from rl_lightning.data.buffers.table import buffer_need
from rl_lightning.data.layout import Experience, Imitation, Replay, Rollouts
from rl_lightning.networks.weighing import FLOAT_BYTES
from rl_lightning.policies.base import Policy
from rl_lightning.room import Need

log = logging.getLogger(__name__)

# So many steps beyond a small budget take only moments.
_HARMLESS_STEPS = 2048
# The dict and the arrays that hold a step until its round ends.
_STEP_BYTES = 1000


def within_budget(experience: Experience, num_envs: int, total_steps: int) -> Experience:
    """A round that would dwarf the whole run is cut to it, and so is a default warm-up."""
    if isinstance(experience, Imitation) or not total_steps:
        return experience
    if isinstance(experience, Replay) and experience.warmup_yields and experience.warmup_steps >= total_steps:
        log.warning(
            f"The default warmup_steps of {experience.warmup_steps:,} would take the whole run, "
            f"so this one warms up for {total_steps // 2:,}."
        )
        experience = replace(experience, warmup_steps=total_steps // 2)
    envs, asked = num_envs * ranks.world_size(), _steps_per_env(experience, num_envs)
    unit = experience.multiple if isinstance(experience, Rollouts) else 1
    steps = unit * math.ceil(total_steps / (envs * unit))
    if steps >= asked or asked * envs <= total_steps + max(total_steps, _HARMLESS_STEPS):
        return experience
    log.warning(
        f"{_round_argument(experience)} asks for a round of {asked * envs:,} steps, far beyond total_steps. "
        f"This run is one round of {steps * envs:,}."
    )
    if isinstance(experience, Rollouts):
        return replace(experience, steps=steps)
    return replace(experience, round_steps=steps * num_envs)


def feeding_needs(policy: Policy, experience: Experience, num_envs: int) -> list[Need]:
    """What acting, a round's rows and a sampled batch hold at once."""
    stack, (frame, row) = policy.spaces.frame_stack, _row_bytes(policy, experience)
    stacked = row + (stack - 1) * frame
    needs = [
        Need("The envs' stacked frames", 3 * num_envs * stack * frame, "Lower num_envs, frame_stack or image_size.")
    ]
    if not isinstance(experience, Imitation):
        # Rows are collected and then joined. A rollout is also laid out by env, with its frames stacked.
        what, laid_out = ("The rollout", 2 * stacked - row) if isinstance(experience, Rollouts) else ("A round", 0)
        size = _steps_per_env(experience, num_envs) * (_STEP_BYTES + num_envs * (2 * row + laid_out))
        needs.append(Need(what, size, f"Lower {_round_argument(experience)}, num_envs, frame_stack or image_size."))
    if not isinstance(experience, Rollouts):
        length = (experience.window.length or 2) if isinstance(experience, Replay) else 1
        mend = "Lower batch_size, a sample's steps (n_step, horizon, sequence_length), frame_stack or image_size."
        needs.append(Need("A batch", experience.batch_size * length * stacked, mend))
    return needs


def filling_need(policy: Policy, experience: Replay, buffer: ReplayBuffer, total_steps: int) -> Need:
    """The memory that the run will fill. The buffer checks its whole capacity for itself."""
    rows = min(buffer.capacity, total_steps // ranks.world_size())
    return buffer_need(
        0 if buffer.directory or buffer.device or buffer.env_device else rows * _row_bytes(policy, experience)[1]
    )


def _row_bytes(policy: Policy, experience: Experience) -> tuple[int, int]:
    """Those of one frame, and those of its whole row."""
    spaces, memory = policy.spaces, policy.memory_shapes()
    frame = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in spaces.observation.entries)
    # A game's memory is named by side.
    recorded = [name for name in memory if name.rpartition(".")[2] in getattr(experience, "recorded", ())]
    floats = 2 + spaces.action.size + sum(math.prod(memory[name]) for name in recorded)
    return frame, frame + FLOAT_BYTES * floats + spaces.masked * spaces.action.mask_size


def _steps_per_env(experience: Rollouts | Replay, num_envs: int) -> int:
    return experience.steps if isinstance(experience, Rollouts) else math.ceil(experience.round_steps / num_envs)


def _round_argument(experience: Rollouts | Replay) -> str:
    return "rollout_steps" if isinstance(experience, Rollouts) else "round_steps"
