"""Frames out of a video file, by their time."""

from pathlib import Path

import numpy as np

from rl_lightning.data.demonstrations.recording import require


def read_video(path: Path, times: np.ndarray, tolerance: float) -> np.ndarray:
    """The RGB frames [time, height, width, 3] at the given rising times, in seconds."""
    frames: list[np.ndarray] = []
    av = require("av")
    # PyAV's shared one has threads, for which a forked worker would wait for ever.
    converter = av.video.reformatter.VideoReformatter()
    with path.open("rb") as file, av.open(file) as container:
        stream = container.streams.video[0]
        # Several processes decode at once, and a seek would have to wait for every thread.
        stream.thread_count = 1
        container.seek(max(0, int((times[0] - tolerance) / stream.time_base)), stream=stream)
        for frame in container.decode(stream):
            if frame.time > times[len(frames)] + tolerance:
                break
            if frame.time >= times[len(frames)] - tolerance:
                frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                if len(frames) == len(times):
                    return np.stack(frames)
    raise ValueError(f"{path.name} has no frame at {times[len(frames)]:.3f} s")
