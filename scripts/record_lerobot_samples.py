"""Write the small LeRobot datasets in tests/recorded, with LeRobot's own writer.

    VENV/bin/python scripts/record_lerobot_samples.py

Run it once with lerobot 0.3.3 for v2.1, and once with 0.4.4 for v3.0. A dot moves on a plane, and every frame shows
where it is, so that a test can tell whether a frame belongs to its row.
"""

import inspect
import shutil
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "recorded"
LENGTHS = (12, 9, 15, 10, 11, 8)
CAMERAS = {"observation.images.top": (48, 64, 3), "observation.images.wrist": (32, 32, 3)}


def picture(position: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The left half is as bright as x, and the right half as y."""
    frame = np.empty(shape, np.uint8)
    frame[:, : shape[1] // 2], frame[:, shape[1] // 2 :] = position
    return frame


def record(name: str, kind: str, lengths: tuple[int, ...]) -> None:
    numbers = {"observation.state": 2, "action": 3, "next.reward": 1}
    features = {key: {"dtype": "float32", "shape": (size,), "names": None} for key, size in numbers.items()}
    features |= {key: {"dtype": "bool", "shape": (1,), "names": None} for key in ("next.done", "next.success")}
    axes = ["height", "width", "channels"]
    features |= {key: {"dtype": kind, "shape": shape, "names": axes} for key, shape in CAMERAS.items()}
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    dataset = LeRobotDataset.create(f"samples/{name}", 10, features, root=FOLDER / name, use_videos=kind == "video")
    for episode, length in enumerate(lengths):
        for time in range(length):
            position = np.array([30 + 12 * time, 40 + 30 * episode], np.float32)
            frame = {key: picture(position, shape) for key, shape in CAMERAS.items()} | {
                "observation.state": position,
                # The third joint never moves.
                "action": np.array([position[0] + 12, position[1], 7], np.float32),
                "next.reward": np.array([time / 10], np.float32),
                "next.done": np.array([time == length - 1]),
                "next.success": np.array([time == length - 1 and episode % 2 == 0]),
            }
            if "task" in inspect.signature(dataset.add_frame).parameters:
                dataset.add_frame(frame, task="Move right")
            else:
                dataset.add_frame(frame | {"task": "Move right"})
        dataset.save_episode()
    getattr(dataset, "finalize", lambda: None)()


if __name__ == "__main__":
    record(f"lerobot-{CODEBASE_VERSION}-video", "video", LENGTHS)
    record(f"lerobot-{CODEBASE_VERSION}-image", "image", LENGTHS[:2])
