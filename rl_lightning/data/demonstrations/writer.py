"""A new Minari dataset that can be read after every episode, however its recording ends."""

import io
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rl_lightning.data.demonstrations.recording import require
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, RLLightningError, first_line

# More than HDF5 needs for the header and the index of one array.
_ARRAY_BYTES, _TEXT_BYTES = 4096, 64


class Stopped(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP ended a recording. The message says what was kept."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


class DatasetWriter:
    """A context manager. An error that leaves it says how many episodes are kept, and with none there is no folder.

    Attributes:
        returns: Of the episodes that are on the disk.
    """

    def __init__(self, output: Path, spaces: Spaces, metadata: dict[str, str]) -> None:
        self._minari, self._output, self._spaces, self._metadata = require("minari"), output, spaces, metadata
        # Minari fails on a relative path.
        self._folder = output.absolute() / "data"
        self.returns: list[float] = []
        self._is_writing, self._signal = False, 0

    def __enter__(self) -> "DatasetWriter":
        with self._writing():
            self._output.parent.mkdir(parents=True, exist_ok=True)
            # Of two processes that want the same folder, only one can make it.
            self._output.mkdir()
        self._handlers = ExitStack()
        for name in ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            # One that `nohup` ignores, or that the caller handles, stays so.
            if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._handlers.callback(signal.signal, number, signal.signal(number, self._stop))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._handlers.close()
        if not self.returns:
            shutil.rmtree(self._output, ignore_errors=True)
        elif error:
            kept = f"{self._output} holds the {len(self.returns):,} episodes that were whole."
            if isinstance(error, RLLightningError | Stopped):
                error.args = (f"{error} {kept}",)
            else:
                error.add_note(kept)

    def _stop(self, number: int, frame: object) -> None:
        self._signal = number
        if not self._is_writing:
            raise Stopped(number)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A signal waits until the files are whole again."""
        self._is_writing = True
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else first_line(error)
            raise ConfigError(
                f"Cannot write to {self._output}: {cause}. Make room, or choose another folder."
            ) from None
        finally:
            self._is_writing = False
        if self._signal:
            raise Stopped(self._signal)

    def add(self, rows: Columns) -> None:
        """Write an episode's rows, the last of which holds only its final observation."""
        episode = self._minari.data_collector.EpisodeBuffer(
            observations=self._spaces.observation.decode_batch(rows),
            actions=self._spaces.action.decode_batch(rows["action"][:-1]),
            rewards=rows["reward"][:-1],
            terminations=rows["terminated"][:-1],
            truncations=rows["truncated"][:-1],
            infos={"action_mask": rows["action_mask"]} if "action_mask" in rows else {},
        )
        with self._writing():
            if not self.returns:
                self._create()
            # The index of episodes grows in ever larger blocks.
            self._reserve(_bytes_for(vars(episode)) + 128 * len(self.returns))
            summary = self._folder / "metadata.json"
            before = summary.read_bytes()
            try:
                self._storage.update_episodes([episode])
            except OSError:
                # Minari empties this file before it writes it again.
                with suppress(OSError):
                    summary.write_bytes(before)
                raise
            self.returns.append(float(rows["reward"].sum()))

    def _create(self) -> None:
        spaces, given = (self._spaces.observation.space, self._spaces.action.space), self._output.name
        storage = self._minari.dataset.minari_storage.MinariStorage.new(self._folder, *spaces, jpeg_encoding=False)
        name = re.sub(r"[^\w-]", "_", re.sub(r"-v\d+$", "", given), flags=re.ASCII)
        identity = {"dataset_id": name + (given[len(name) :] or "-v0"), "minari_version": self._minari.__version__}
        storage.update_metadata(self._metadata | identity)
        # An empty file that HDF5 knows as its own. It is made in memory, where HDF5 cannot fail.
        with require("h5py").File(image := io.BytesIO(), "w", track_order=True):
            pass
        (self._folder / "main_data.hdf5").write_bytes(image.getvalue())
        self._storage = storage

    def _reserve(self, size: int) -> None:
        """A write that fails inside HDF5 can ruin the whole file. So lengthen it first: HDF5 cuts off what is left."""
        path = self._folder / "main_data.hdf5"
        length = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(bytes(size))
        except OSError:
            os.truncate(path, length)
            raise


def _bytes_for(tree: Any) -> int:
    """The most that nested arrays take in HDF5, which pads their chunks."""
    if isinstance(tree, dict | tuple):
        return _ARRAY_BYTES // 4 + sum(map(_bytes_for, tree.values() if isinstance(tree, dict) else tree))
    if isinstance(tree, list):
        return _ARRAY_BYTES + 2 * sum(_TEXT_BYTES + len(text.encode()) for text in tree)
    return 0 if tree is None else _ARRAY_BYTES + 2 * tree.nbytes
