"""What Diffusion Policy and ACT share: windows of demonstrated actions, their scaling, and cameras."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.base import DEFAULT_GAMMA, Algorithm
from rl_lightning.algorithms.requirements import require_continuous
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.chunk_network import ChunkNetwork, Presentation
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.resnet import RESNET18
from rl_lightning.networks.scaler import Scaling

MAX_STEPS = 4096


class ChunkImitation(Algorithm):
    """Imitates sequences of continuous actions. A subclass's `build` calls this one, and sets `network`.

    Args:
        batch_size: Samples in an update.
        n_obs_steps: Observations that it sees.
        horizon: Actions that it predicts.
        eval_delay: Validate and test as if each prediction took this many steps, as it may in the background.
        scaling: Map the demonstrations' `range` to [-1, 1], or give them a `standard` mean and deviation.
        action_origin: An observation key in the actions' own units, such as the position that they command.
            Actions are then learned as offsets from its latest value.
        relative_observations: Keys that hold points in those units too, which are also shown as offsets.
        frame_differences: Also show how each vector changed from frame to frame.
        channels: Widths of the stages of a camera's ResNet. By default ResNet-18's.
        crop_fraction: The share of an image's sides to keep: at random in training, and otherwise in the centre.

    Attributes:
        camera_arguments: What every `Camera` is made from, beside its image's shape.
    """

    is_continuous = True
    network: ChunkNetwork
    bound_arguments: tuple[str, ...] = ("activation", "scaling", "action_origin", "relative_observations")
    live_arguments = Algorithm.live_arguments - {"gamma"}
    tunes_pretrained = True

    def __init__(
        self,
        *,
        batch_size: int,
        n_obs_steps: int,
        horizon: int,
        scaling: Scaling,
        crop_fraction: float,
        eval_delay: int = 0,
        action_origin: str | None = None,
        relative_observations: Sequence[str] = (),
        frame_differences: bool = False,
        channels: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self.gamma != DEFAULT_GAMMA:
            raise ConfigError(f"{type(self).__name__} learns from no rewards, so gamma would do nothing. Leave it out.")
        self.batch_size = checks.count("batch_size", batch_size, maximum=checks.MAX_ROWS)
        self.horizon = checks.count("horizon", horizon, maximum=MAX_STEPS)
        self.n_obs_steps = checks.count("n_obs_steps", n_obs_steps, maximum=self.horizon)
        self.eval_delay = checks.count("eval_delay", eval_delay, 0)
        self.presentation = Presentation(scaling, action_origin, relative_observations, frame_differences)
        self.camera_arguments: dict[str, Any] = {
            "channels": checks.widths("channels", channels or RESNET18),
            "crop_fraction": checks.positive_fraction("crop_fraction", crop_fraction),
        }

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        if spaces.frame_stack not in (1, self.n_obs_steps):
            raise ConfigError(f"{type(self).__name__} stacks n_obs_steps observations itself. Leave frame_stack out.")
        if spaces.offsets and self.presentation.action_origin:
            raise ConfigError("action_origin and relative.action_limit would both make actions offsets. Keep one.")
        if spaces.relative.observations or spaces.relative.frame_differences:
            raise ConfigError(
                f"{type(self).__name__} scales observations itself. In place of the data's relative, give it "
                "relative_observations and frame_differences."
            )
        # It always normalises, by the demonstrations' statistics.
        return replace(spaces, frame_stack=self.n_obs_steps, normalize_observations=False)

    def build(self, spaces: Spaces) -> None:
        require_continuous(self, spaces)
        if spaces.frame_stack != self.n_obs_steps:
            raise ConfigError(f"The saved policy has an n_obs_steps of {spaces.frame_stack}. Keep it.")

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        self.network.fit_scalers(demonstrations, keep_scale=not self.is_blank)

    def idle_arguments(self) -> dict[str, str]:
        blind = idle_if(not self.network.cameras, "with no image", "crop_fraction")
        return blind | idle_if(self.n_obs_steps == 1, "with an n_obs_steps of 1", "frame_differences")
