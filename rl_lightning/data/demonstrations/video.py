"""Frames out of a video file, by their time in seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import require

# Encoders store a frame no further than this from its place.
_REORDERED_FRAMES = 16


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, require("av").open(file) as container:
        stream = container.streams.video[0]
        # Several processes decode at once, and a seek would have to wait for every thread.
        stream.thread_count = 1
        yield stream


def _seek(stream: Any, time: float) -> None:
    stream.container.seek(max(0, int(time / stream.time_base)), stream=stream)


def frame_times(path: Path, start: float, stop: float) -> np.ndarray:
    """The rising times of the frames from `start` to `stop`, and perhaps of a few around them. It decodes none."""
    times = []
    with _opened(path) as stream:
        margin = _REORDERED_FRAMES / float(stream.average_rate or 1)
        _seek(stream, start - margin)
        for packet in stream.container.demux(stream):
            if packet.pts is not None and not packet.is_discard:
                times.append(float(packet.pts * stream.time_base))
                if times[-1] > stop + margin:
                    break
    return np.sort(times)


def read_video(path: Path, times: np.ndarray, is_plane: bool) -> np.ndarray:
    """The frames [time, height, width, channels] at some of `frame_times`: RGB, unless they have one channel."""
    wanted, places = np.unique(times, return_inverse=True)
    # PyAV's shared one has threads, for which a forked worker would wait for ever.
    converter = require("av").video.reformatter.VideoReformatter()
    frames: list[np.ndarray] = []
    with _opened(path) as stream:
        for frame in _decode_from(stream, wanted[0]):
            if (time := float(frame.pts * stream.time_base)) > wanted[len(frames)]:
                break
            if time == wanted[len(frames)]:
                frames.append(_pixels(frame, converter, is_plane))
                if len(frames) == len(wanted):
                    return np.stack([frames[place] for place in places])
    raise ValueError(f"{path.name} has no frame at {wanted[len(frames)]:.3f} s")


def _decode_from(stream: Any, time: float) -> Iterator[Any]:
    """In an open GOP, frames just before a keyframe are stored after it, and need the GOP before too."""
    back = 0.0
    while True:
        _seek(stream, time - back)
        frames = stream.container.decode(stream)
        first = next(frames, None)
        if back > time or (first and float(first.pts * stream.time_base) <= time):
            yield from [first] if first else []
            yield from frames
            return
        back = 2 * back or 0.25


def _pixels(frame: Any, converter: Any, is_plane: bool) -> np.ndarray:
    components = frame.format.components
    if components[0].bits > 8 and not frame.format.is_rgb and (is_plane or len(components) == 1):
        # Any conversion would stretch the depths over another range.
        plane = np.frombuffer(frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2")
        return plane.reshape(frame.height, -1)[:, : frame.width, None].astype(np.uint16)
    return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
