"""PushT (Chi et al., 2023, arXiv:2303.04137), on gym-pusht's simulator."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from rl_lightning import checks

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

from gym_pusht.envs import PushTEnv

_OBSERVATIONS = {"state": "environment_state_agent_pos", "pixels": "pixels_agent_pos"}


class PushT(PushTEnv):
    """A disc pushes a T onto its outline. An action is the position, from 0 to 512, that the disc moves towards.

    The reward is the covered share of the outline, over 0.95 and at most 1. `info["score"]` is the episode's best
    reward so far, which is what papers report.

    Args:
        obs_type: Beside `agent_pos`, `state` shows the T's 8 corners as `environment_state`, and `pixels` an image.
        max_steps: The time limit.
        stop_on_success: End the episode once more than 95% is covered, as papers on imitation do. Staying just
            short of that then returns more, so choose checkpoints by `score`.
        simulator_arguments: For gym-pusht, such as `observation_width`.
    """

    def __init__(
        self,
        obs_type: Literal["state", "pixels"] = "state",
        max_steps: int = 300,
        stop_on_success: bool = False,
        **simulator_arguments: Any,
    ) -> None:
        super().__init__(_OBSERVATIONS[checks.one_of("obs_type", obs_type, _OBSERVATIONS)], **simulator_arguments)
        self._max_steps, self._stops = checks.count("max_steps", max_steps), stop_on_success

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps, self._score = 0, 0.0
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, success, _, info = super().step(action)
        # The polygons come in an order that changes from run to run, and the last bits of their area with it.
        reward = round(float(reward), 9)
        self._steps, self._score = self._steps + 1, max(self._score, reward)
        terminated = bool(success and self._stops)
        return observation, reward, terminated, self._steps >= self._max_steps, info | {"score": self._score}

    @staticmethod
    def derive_columns(columns: Mapping[str, np.ndarray], wanted: Collection[str]) -> dict[str, np.ndarray]:
        """What the authors' recording lacks, from its `state` [time, 5]: the disc's position and the T's pose."""
        states = columns.get("state")
        if states is None or states.shape[1:] != (5,):
            return {}
        simulator, corners, coverage = PushTEnv(), [], []
        simulator.reset(seed=0)
        for *_, x, y, angle in states.tolist():
            # The angle comes first, because the T turns about its centre of mass and not about its position.
            simulator.block.angle = angle
            simulator.block.position = x, y
            corners.append(simulator.get_keypoints(simulator._block_shapes).ravel())
            if "reward" in wanted:
                coverage.append(simulator._get_coverage())
        derived = {"agent_pos": states[:, :2], "environment_state": np.array(corners, np.float32)}
        if coverage:
            reached = np.array(coverage[1:] + coverage[-1:]) / simulator.success_threshold
            derived["reward"] = np.minimum(reached, 1).round(9)
        return derived
