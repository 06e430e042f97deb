"""From a path or a hub id to an open recording."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_lightning.data.demonstrations.lerobot_format import VERSIONS, LeRobotRecording
from rl_lightning.data.demonstrations.minari_format import MinariRecording
from rl_lightning.data.demonstrations.recording import Recording, require
from rl_lightning.data.demonstrations.zarr_format import ZarrRecording, root_in_zip
from rl_lightning.errors import DemonstrationError, RLLightningError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_FORMATS = "a Diffusion Policy zarr (folder or zip), a LeRobot dataset or a Minari dataset"


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Report whatever a damaged file makes its library raise, with the place."""
    try:
        yield
    except RLLightningError:
        raise
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError) and error.filename
        cause = f"{error.filename} is missing" if is_missing else first_line(error)  # type: ignore[attr-defined]
        mend = "Restore the file" + (", or leave the episode out with demo_episodes" if "episode" in place else "")
        raise DemonstrationError(f"Cannot read {place}: {cause or type(error).__name__}. {mend}.") from None


def open_recording(name: str, hint: str = "") -> Recording:
    """A path that exists comes first. Otherwise `owner/name` or `owner/name@revision` is a LeRobot hub dataset."""
    path, hub_id = Path(name).expanduser(), _HUB_ID.fullmatch(name)
    # `data/typo` beside a folder `data` is a mistake, and no reason to ask the hub.
    if hub_id and not path.exists() and not path.parent.exists():
        path = _download(hub_id[1], hub_id[2], hint)
    if not path.exists():
        raise DemonstrationError(f"The demonstrations {name} do not exist. Give the path of {_FORMATS}.{hint}")
    with reading(str(path)):
        if recording := _detect(path):
            return recording
        # Such as the folder that PushT's zip unpacks to.
        if path.is_dir() and len(inner := list(path.glob("*.zarr"))) == 1 and (recording := _detect(inner[0])):
            return recording
    raise DemonstrationError(f"{path} holds no demonstrations that are known here. Give the path of {_FORMATS}.")


def _detect(path: Path) -> Recording | None:
    if path.is_file():
        return ZarrRecording(path) if zipfile.is_zipfile(path) and root_in_zip(path) is not None else None
    if (path / "meta/episode_ends").is_dir():
        return ZarrRecording(path)
    if (path / "meta/info.json").is_file():
        return LeRobotRecording(path)
    return next((MinariRecording(each) for each in (path / "data", path) if (each / "metadata.json").is_file()), None)


def _download(repository: str, revision: str | None, hint: str) -> Path:
    """LeRobot tags each dataset with its format's version, and its main branch may be any of them."""
    hub = require("huggingface_hub")
    for candidate in [revision] if revision else [*VERSIONS, "main"]:
        try:
            return Path(hub.snapshot_download(repository, repo_type="dataset", revision=candidate))
        except Exception as error:
            cause = first_line(error)
            # Offline, another revision may still be in the cache.
            if not isinstance(error, hub.errors.RevisionNotFoundError | hub.errors.LocalEntryNotFoundError):
                break
    raise DemonstrationError(
        f"The demonstrations {repository} are no folder here, and the hub did not give them: {cause}. "
        f"Check the name.{hint}"
    )
