"""A dataset on the Hugging Face Hub, of which only the files that a run needs are downloaded."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rl_lightning.data.demonstrations.recording import require
from rl_lightning.errors import DemonstrationError, first_line

_AT_ONCE = 8


class Download:
    """Starts with a LeRobot dataset's metadata, or with the whole of any other.

    Args:
        revisions: The first that exists is taken. LeRobot tags a dataset with its format's version, and the main
            branch may be in any of them.

    Attributes:
        folder: In the hub's cache. It is named after one commit, from which all files come.
    """

    def __init__(self, repository: str, revisions: Sequence[str]) -> None:
        hub, self._repository = require("huggingface_hub"), repository
        snapshot = partial(hub.snapshot_download, repository, repo_type="dataset")
        for revision in revisions:
            try:
                self.folder = Path(snapshot(revision=revision, allow_patterns="meta/*"))
                break
            # Offline, another revision may still be in the cache.
            except (hub.errors.RevisionNotFoundError, hub.errors.LocalEntryNotFoundError):
                if revision == revisions[-1]:
                    raise
        if not (self.folder / "meta/info.json").exists():
            snapshot(revision=revision)

    def fetch(self, paths: Iterable[Path]) -> None:
        """Files in `folder`. One that the hub lacks stays missing."""
        if missing := sorted({path for path in paths if not path.exists()}):
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(self._fetch, missing))

    def _fetch(self, path: Path) -> None:
        hub, name = require("huggingface_hub"), path.relative_to(self.folder).as_posix()
        try:
            hub.hf_hub_download(self._repository, name, repo_type="dataset", revision=self.folder.name)
        except Exception as error:
            is_out_of_reach = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if is_out_of_reach or not isinstance(error, hub.errors.EntryNotFoundError):
                raise DemonstrationError(
                    f"The hub did not give {name} of {self._repository}: {first_line(error)}. Try again."
                ) from None
