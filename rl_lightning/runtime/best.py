"""A run's `best.ckpt`. The file holds its own score, since the checkpoint that a run resumes from may be older."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_lightning.errors import CheckpointError
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from rl_lightning.runtime.folder import numbered
from rl_lightning.runtime.settings import Settings, as_released, essentials, evaluation_of
from rl_lightning.runtime.tracking.records import leaves


def _conditions(data: dict[str, Any], is_game: bool) -> Settings:
    """A game's defaults are not those of 0.1.0, which had none."""
    settings = essentials(dict(leaves({"data": data})))
    return evaluation_of(settings if is_game else as_released(settings))


@dataclass
class Best:
    """The `score` of the best validation so far and its `step`, or None for both."""

    monitor: str
    mode: str
    score: float | None = None
    step: int | None = None
    # The step of a file whose score was measured in another way, or is not known.
    _incomparable: int | None = field(default=None, repr=False)

    def record(self) -> dict[str, Any]:
        best = None if self.score is None else {"score": self.score, "step": self.step}
        return {"monitor": [self.monitor, self.mode], "best": best}

    def take_over(self, path: Path, resumed: dict[str, Any], data: dict[str, Any]) -> None:
        """Go on from the file at `path`. For one of 0.1.0, the score is in the `resumed` checkpoint's record."""
        try:
            checkpoint = read_checkpoint(path)
        except CheckpointError:
            return
        saved, step = checkpoint[KEY], checkpoint[KEY]["steps"]
        record = saved.get("chosen_by", resumed)
        if "chosen_by" in saved and not record["best"]:
            return
        is_same = record.get("monitor") == [self.monitor, self.mode] and (record["best"] or {}).get("step") == step
        is_game = bool(saved["spaces"].get("sides"))
        if is_same and _conditions(saved["config"]["data"], is_game) == _conditions(data, is_game):
            self.score, self.step = record["best"]["score"], step
        else:
            self._incomparable = step

    def is_beaten_by(self, score: float) -> bool:
        """A tie goes to the later policy, which has had longer to become reliable."""
        sign = 1 if self.mode == "max" else -1
        return not math.isnan(score) and (self.score is None or sign * score >= sign * self.score)

    def make_room(self, path: Path) -> None:
        """A file that may be better than what replaces it is kept as `best-STEP.ckpt`."""
        step, self._incomparable = self._incomparable, None
        if step is not None and path.exists():
            names = numbered(path.with_name(f"{path.stem}-{step}"), path.suffix)
            path.rename(next(name for name in names if not name.exists()))

    def __str__(self) -> str:
        return "the final policy" if self.score is None else f"{self.monitor} {self.score:.5g} at step {self.step:,}"
