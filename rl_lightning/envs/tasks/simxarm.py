"""The xArm lift task of Feng et al. (2023, arXiv:2310.16029), on gym-xarm's simulator."""

import contextlib
import copy
import io
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.envs.quirks import mend_joint_types
from rl_lightning.envs.rendering import render_without_display

# gym-xarm would set this too, but only after MuJoCo has read it.
render_without_display()

import mujoco  # noqa: E402
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer  # noqa: E402

# gymnasium-robotics prints a notice about other envs.
with contextlib.redirect_stderr(io.StringIO()):
    from gym_xarm.tasks import Lift

mend_joint_types()

_OBSERVATIONS = {"state": "state", "pixels": "pixels_agent_pos"}
_PHYSICS_STEPS = 40
_ACTION_REPEAT = 2
# How far the gripper moves, in metres, in a step with an action of 1.
_REACH = 0.095


class XarmLift(Lift):
    """An arm must raise a cube by 15 cm. An action moves the gripper in x, y and z, and closes it.

    gym-xarm differs from the original task in three ways, which are undone here: it cannot render, it compares
    heights above the table with a target in world coordinates, and it runs 2 physics steps for an action, not 40.
    A step is one of the original's decisions, which apply an action twice.

    Args:
        obs_type: `state` is 28 numbers. `pixels` is an image and `agent_pos`, the gripper's position and angle.
        max_steps: The time limit.
        stop_on_success: End the episode once the cube is high enough. An algorithm that maximises return then
            does better to hold it just below.
        simulator_arguments: For gym-xarm, such as `observation_width`.
    """

    def __init__(
        self,
        obs_type: Literal["state", "pixels"] = "state",
        max_steps: int = 25,
        stop_on_success: bool = False,
        **simulator_arguments: Any,
    ) -> None:
        self._max_steps, self._stops = checks.count("max_steps", max_steps), stop_on_success
        self._renderers: dict[str, MujocoRenderer] = {}
        obs_type = _OBSERVATIONS[checks.one_of("obs_type", obs_type, _OBSERVATIONS)]  # type: ignore[assignment]
        super().__init__(obs_type=obs_type, **simulator_arguments)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # Or the last episode's grip and solver state would carry over, and a seed would not decide the episode.
        mujoco.mj_resetData(self.model, self.data)
        self._steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._action, reward = np.clip(action, -1, 1), 0.0
        for _ in range(_ACTION_REPEAT):
            self._apply_action(self._action)
            mujoco.mj_step(self.model, self.data, nstep=_PHYSICS_STEPS)
            mujoco.mj_forward(self.model, self.data)
            reward += float(self.get_reward())
        self._steps, success = self._steps + 1, bool(self.is_success())
        return self.get_obs(), reward, success and self._stops, self._steps >= self._max_steps, {"is_success": success}

    def scripted_action(self) -> np.ndarray:
        """Move above the cube, go down, close and lift. It depends on the state alone, so it recovers from slips."""
        gap = self.obj - self.eef
        aside = np.linalg.norm(gap[:2])
        is_around = aside < 0.03 and abs(gap[2]) < 0.035
        if is_around and self.gripper_angle[0] > 0.2:
            move, grip = np.array([0, 0, self.z_target + 0.05 - self.obj[2]]), 1
        elif is_around:
            move, grip = gap, 1
        else:
            move, grip = gap + np.array([0, 0, min(0.1, 2 * max(0, aside - 0.02))]), -1
        return np.clip([*move / _REACH, grip], -1, 1).astype(np.float32)

    @property
    def eef(self) -> np.ndarray:
        return self.data.site("grasp").xpos.copy()

    @property
    def obj(self) -> np.ndarray:
        return self.data.site("object_site").xpos.copy()

    @property
    def robot_state(self) -> np.ndarray:
        return np.concatenate([self.eef, self.gripper_angle])

    def _initialize_observation_space(self) -> gym.Space:
        if self.obs_type == "state":
            return gym.spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)
        pixels = gym.spaces.Box(0, 255, (self.observation_height, self.observation_width, 3), np.uint8)
        return gym.spaces.Dict(pixels=pixels, agent_pos=gym.spaces.Box(-np.inf, np.inf, (4,), np.float64))

    def _initialize_renderer(self, renderer_type: str) -> str:
        """A name. The renderer is made when it is first used, so that states need no OpenGL."""
        return renderer_type

    def _render(self, renderer: str) -> np.ndarray:
        if renderer not in self._renderers:
            width, height = getattr(self, f"{renderer}_width"), getattr(self, f"{renderer}_height")
            model = copy.deepcopy(self.model)
            model.vis.global_.offwidth, model.vis.global_.offheight = width, height
            self._renderers[renderer] = MujocoRenderer(model, self.data, None, width, height, camera_name="camera0")
        mujoco.mj_forward(self.model, self.data)
        if viewer := self._renderers[renderer].viewer:
            # Several envs in one process each have a context.
            viewer.make_context_current()
        return self._renderers[renderer].render("rgb_array").copy()

    def close(self) -> None:
        while self._renderers:
            self._renderers.popitem()[1].close()
