"""From a path or an id to an open recording."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

from rl_lightning.data.demonstrations import cells, hub
from rl_lightning.data.demonstrations.arrays_format import Hdf5Recording, NpzRecording, is_npz
from rl_lightning.data.demonstrations.lerobot_format import VERSIONS, LeRobotRecording
from rl_lightning.data.demonstrations.minari_format import MinariRecording
from rl_lightning.data.demonstrations.naming import Naming
from rl_lightning.data.demonstrations.recording import Recording, is_hidden, reading
from rl_lightning.data.demonstrations.robomimic_format import RobomimicRecording, is_robomimic
from rl_lightning.data.demonstrations.table_format import TableRecording
from rl_lightning.data.demonstrations.zarr_format import ZarrRecording, root_in_zip
from rl_lightning.errors import DemonstrationError, RLLightningError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_MINARI_ID = re.compile(r"(?:[\w-]+/)*[\w-]+-v\d+")
_FORMATS = "a Diffusion Policy zarr, a LeRobot or Minari dataset, or an npz, HDF5, CSV, TSV or parquet file"
_ARRAYS = (".npz", ".hdf5", ".h5")
_HDF5 = b"\x89HDF"


def open_recording(name: str, naming: Naming | None = None, hint: str = "") -> Recording:
    """A path comes first, then the id of an installed Minari dataset, and then `owner/name[@revision]` on the hub."""
    path, hub_id, download = Path(name).expanduser(), _HUB_ID.fullmatch(name), None
    if not path.exists() and _MINARI_ID.fullmatch(name):
        path = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"), name).expanduser()
        hint += f" If it is Minari's id, run `minari download {name}`."
    if not path.exists() and hub_id and not (cells.kind_of(path) or path.suffix in _ARRAYS):
        try:
            download = hub.Download(hub_id[1], [hub_id[2]] if hub_id[2] else [*VERSIONS, "main"])
        except RLLightningError:
            raise
        except Exception as error:
            raise DemonstrationError(
                f"The demonstrations {name} do not exist here, and the hub did not give them: {first_line(error)}. "
                f"Check the name.{hint}"
            ) from None
        path = download.folder
    if not path.exists():
        raise DemonstrationError(f"The demonstrations {name} do not exist. Give the path of {_FORMATS}.{hint}")
    with reading(str(path)):
        if download and _format_of(path) is LeRobotRecording:
            return LeRobotRecording(path, download)
        # Such as the folder that a zip unpacks to.
        inner = [] if _format_of(path) or path.is_file() else _datasets_in(path)
        path = inner[0] if len(inner) == 1 else path
        if recording := _format_of(path):
            return recording(path, naming or Naming()) if recording.is_log else recording(path)
    if inner:
        raise DemonstrationError(f"{path} holds {len(inner)} datasets. Give one, such as {inner[0]}.")
    raise DemonstrationError(f"{path} holds no demonstrations that are known here. Give the path of {_FORMATS}.")


def _datasets_in(folder: Path) -> list[Path]:
    """Loose files count only where there is no dataset's folder."""
    found = sorted(path for path in folder.iterdir() if not is_hidden(path.name) and _format_of(path))
    return [path for path in found if path.is_dir()] or found


def _format_of_file(path: Path) -> Any:
    if cells.kind_of(path):
        return TableRecording
    with path.open("rb") as file:
        if file.read(len(_HDF5)) == _HDF5:
            return RobomimicRecording if is_robomimic(path) else Hdf5Recording
    if zipfile.is_zipfile(path):
        return ZarrRecording if root_in_zip(path) is not None else NpzRecording if is_npz(path) else None
    return None


def _format_of(path: Path) -> Any:
    """The class that reads it, if any."""
    if path.is_file():
        return _format_of_file(path)
    if (path / "meta/episode_ends").is_dir():
        return ZarrRecording
    if (path / "meta/info.json").is_file():
        return LeRobotRecording
    files = path / "data/metadata.json", path / "metadata.json"
    return (
        MinariRecording if any(each.is_file() and b'"total_episodes"' in each.read_bytes() for each in files) else None
    )
