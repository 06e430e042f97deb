"""Pictures of what a model predicts, for the run's folder and its tracker."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.envs.observations import Entry, has_channels_last
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.encoders import Tensors
from rl_lightning.runtime.artifacts import run_folder, trackers

_COLUMNS = 4
_MAX_CURVES = 12
_MAX_FRAMES = 16
# Each channel of a grid gets a colour.
_PALETTE = np.array([[0.2, 0.6, 1], [1, 1, 1], [0.4, 0.4, 0.4], [1, 0.4, 0.2], [0.3, 0.9, 0.3], [1, 0.9, 0.2]])


def log_picture(trainer: Any, name: str, draw: Callable[[], Any]) -> None:
    """Save a figure as NAME/STEP.png in the run's folder, or else the logger's. With neither, it is not drawn."""
    if (folder := run_folder(trainer)) is None:
        return
    path = folder / name / f"{trainer.global_step:09}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    draw().savefig(path, dpi=100)
    for tracker in trackers(trainer):
        tracker.log_artifact(path, name)


def comparison(spaces: Spaces, real: Tensors, imagined: Tensors, context: int) -> Any:
    """One sequence [1, time, ...] of each entry beside its prediction: frames for images, and curves for the rest."""
    # It takes half a second to import, and few runs draw.
    from matplotlib.figure import Figure

    strips, curves = [], []
    for entry in spaces.observation.entries:
        pair = [_latest_frame(each[entry.name][0], entry, spaces.frame_stack) for each in (real, imagined)]
        if entry.is_image:
            strips.append((entry.name, np.vstack([_strip(frames, entry) for frames in pair])))
        else:
            curves += [(f"{entry.name}[{i}]", pair[0][:, i], pair[1][:, i]) for i in range(pair[0].shape[1])]
    curves = curves[:_MAX_CURVES]
    rows = len(strips) + -(-len(curves) // _COLUMNS)
    figure = Figure(figsize=(12, 0.5 + 2 * rows), layout="constrained")
    figure.suptitle(f"The model sees the first {context} steps, and then only the actions")
    grid = figure.add_gridspec(rows, _COLUMNS)
    for row, (name, strip) in enumerate(strips):
        axes = figure.add_subplot(grid[row, :], title=name, xticks=[])
        axes.imshow(strip, interpolation="nearest")
        axes.set_yticks([len(strip) / 4, 3 * len(strip) / 4], ["real", "imagined"])
    for index, (name, happened, predicted) in enumerate(curves):
        axes = figure.add_subplot(grid[len(strips) + index // _COLUMNS, index % _COLUMNS], title=name)
        axes.plot(happened, label="real")
        axes.plot(predicted, "--", label="imagined")
        axes.axvline(context - 0.5, color="grey", linewidth=0.5)
        if index == 0:
            axes.legend(frameon=False)
    return figure


def _latest_frame(values: Tensor, entry: Entry, frame_stack: int) -> np.ndarray:
    """[time, channels, height, width] for an image, and otherwise [time, size]."""
    latest = values.float().cpu().numpy()[:, -values.shape[1] // frame_stack :]
    if entry.is_image and latest.ndim == 2:
        latest = latest.reshape(len(latest), *entry.shape)
        latest = np.moveaxis(latest, -1, -3) if len(entry.shape) > 2 and has_channels_last(entry.shape) else latest
        return latest.reshape(len(latest), -1, *latest.shape[-2:])
    return latest


def _strip(frames: np.ndarray, entry: Entry) -> np.ndarray:
    frames = np.moveaxis(frames[:_MAX_FRAMES], 1, -1)
    depth = frames.shape[-1]
    colours = np.eye(3) if depth == 3 and entry.kind == "pixels" else np.resize(_PALETTE, (depth, 3))
    coloured = (frames @ (np.ones((1, 3)) if depth == 1 else colours)).clip(0, 1)
    return np.hstack(list(np.pad(coloured, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=0.25)))
