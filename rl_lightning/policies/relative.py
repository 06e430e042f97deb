"""The two ends of a policy that learns offsets; see `Relative`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs.relative import ActionOffsets, measure_from
from rl_lightning.envs.spaces import Spaces
from rl_lightning.tracing import traceable


@traceable
class Targets(nn.Module):
    """Turns a learner's action vectors into the env's, whose own codec then clips them to its bounds."""

    def __init__(self, actions: ActionOffsets) -> None:
        super().__init__()
        self.origin, own, env = actions.origin, actions.offsets, actions.absolute
        reach = np.where(actions.is_relative, 1, np.inf)
        radius = np.where(env.radius > 0, env.radius, 1)
        terms = np.stack([reach, own.radius / radius, actions.is_relative / radius, (own.centre - env.centre) / radius])
        self.terms = nn.Buffer(torch.tensor(terms.tolist()), persistent=False)

    def forward(self, actions: Tensor, observation: dict[str, Tensor]) -> Tensor:
        """Both are [env, size], and `observation` is raw."""
        reach, scale, origin_scale, shift = self.terms
        return scale * actions.minimum(reach).maximum(-reach) + origin_scale * observation[self.origin] + shift


class Points:
    """Measures the points in some columns from the origin of their own frame. They may be arrays or tensors."""

    def __init__(self, spaces: Spaces) -> None:
        columns, relative = {name.removeprefix("observation."): name for name in spaces.names}, spaces.relative
        # An actor's spaces may lack some.
        self._names = [columns[key] for key in relative.observations or () if key in columns]
        self._origin = relative.origin_in(spaces.observation).name if self._names else ""

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        for name in filter(columns.__contains__, self._names):
            columns = columns | {name: measure_from(columns[self._origin], columns[name])}
        return columns
