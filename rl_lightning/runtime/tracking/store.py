"""Where runs are kept: choosing, checking, creating and opening an MLflow tracking store."""

import os
import re
import sqlite3
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib.metadata import entry_points
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from filelock import FileLock

from rl_lightning.errors import ConfigError, first_line
from rl_lightning.masking import without_secrets
from rl_lightning.memory import paused_collector

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEY_TAG = "rl_lightning.key"
IDENTITY_TAG = "rl_lightning.identity"
# With a time after it.
EVALUATION_TAG = "rl_lightning.evaluation."
PARENT_TAG = "mlflow.parentRunId"
# Tells the UI that the experiment holds training runs, not the traces of language models.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
SCHEMES = {"http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks", "databricks-uc"}
PROBE_SECONDS = 5
EXPERIMENTS_PER_SEARCH = 100

# A child forked in the middle of an import inherits that module's lock, with no thread to release it.
_importing = threading.RLock()


def wait_for_imports() -> None:
    if _importing.acquire(timeout=60):
        _importing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_imports)


def describe(error: BaseException) -> str:
    """A store's error in one short line, without credentials."""
    # SQLAlchemy may put advice of its own before what the database said.
    said = re.search(r"\(\w+\.[\w.]+\) (.+)", str(error))
    return without_secrets(said[1] if said else first_line(error))[:300] or type(error).__name__


def paged(search: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """All that one of the client's searches finds."""
    token = None
    while True:
        yield from (page := search(*args, **kwargs, page_token=token))
        if not (token := page.token):
            return


def search_runs(client: "MlflowClient", experiments: list[str] | None, query: str) -> Iterator[Any]:
    """In the experiments with these ids, or in all."""
    ids = experiments or [each.experiment_id for each in paged(client.search_experiments)]
    for start in range(0, len(ids), EXPERIMENTS_PER_SEARCH):
        yield from paged(client.search_runs, ids[start : start + EXPERIMENTS_PER_SEARCH], query)


def run_with_key(client: "MlflowClient", key: str, experiments: list[str] | None = None) -> Any:
    return next(search_runs(client, experiments, f"tags.`{KEY_TAG}` = '{key}'"), None)


def sqlite_uri(database: Path) -> str:
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=database.as_posix()))


def _check_uri(uri: str) -> Path | None:
    """Refuse a URI that cannot work, and return its database if that is a local file."""
    scheme = re.split(r"[+:]", uri)[0] if ":" in uri or uri in SCHEMES else "file"
    if scheme == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
            return None
        cause = "is a folder, and MLflow no longer accepts its file store"
    elif scheme in ("http", "https") and not re.match(r"https?://[^/:\s]", uri):
        cause = "names no host"
    elif scheme == "sqlite":
        from sqlalchemy import exc, make_url

        with suppress(exc.ArgumentError, ValueError):
            url = make_url(uri)
            if url.database and url.database != ":memory:" and not url.host:
                # Absolute, since the working directory may change before the first write.
                return Path(url.database).absolute()
        cause = "names no database file"
    elif scheme in SCHEMES or scheme in entry_points(group="mlflow.tracking_store").names:
        return None
    else:
        cause = f"has the unknown scheme {scheme!r}"
    raise ConfigError(
        f"The tracking URI {without_secrets(uri)!r} {cause}. Set tracking_uri or MLFLOW_TRACKING_URI to "
        "sqlite:///path/to/mlflow.db or http://host:port, or leave both unset for mlflow.db in this folder."
    )


class Store:
    """The store at `uri`, else at `MLFLOW_TRACKING_URI`, else `mlflow.db` here. Only `connect` touches it."""

    def __init__(self, uri: str | None = None) -> None:
        named = uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.is_default = not named
        self.uri = str(named or sqlite_uri(Path.cwd() / "mlflow.db"))
        self.database = _check_uri(self.uri)
        if self.database:
            _, mark, options = self.uri.partition("?")
            self.uri = sqlite_uri(self.database) + mark + options

        # MLflow takes these from the environment alone. The jitter would draw from the global `random`.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # What MLflow uses of its own dependencies is nothing that a user can mend.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"mlflow\.")

    def __str__(self) -> str:
        return str(self.database or without_secrets(self.uri))

    @property
    def artifact_root(self) -> Path | None:
        """Beside a local database, where `mlflow ui` would put it. A server chooses its own."""
        return self.database.parent / "mlruns" if self.database else None

    def connect(self) -> "MlflowClient":
        """Return a client, creating a local database if need be. Raises quickly when a server is down."""
        with _importing, paused_collector():
            from mlflow import MlflowClient
            from mlflow.utils.logging_utils import should_suppress_logs_in_thread

            if self.database:
                import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

        should_suppress_logs_in_thread.set(True)
        if self.database:
            _create_database(self.database)
        elif self.uri.startswith("http"):
            _probe(self.uri)
        return MlflowClient(self.uri)

    def unserved(self, location: str) -> Path | None:
        """Where `mlflow ui` beside a local database keeps the artifacts of an experiment that it made."""
        parts = urlsplit(location)
        if self.database and parts.scheme == "mlflow-artifacts" and not parts.netloc and ".." not in parts.path:
            return self.database.parent / "mlartifacts" / parts.path.lstrip("/")
        return None

    def experiment_id(self, client: "MlflowClient", wanted: str, given_id: str | None = None) -> str:
        """A deleted experiment keeps its name, so its successors are `name-2`, `name-3` and so on."""
        from mlflow import MlflowException

        if given_id:
            return client.get_experiment(given_id).experiment_id
        root = self.artifact_root
        numbers = count(2)
        name = wanted
        while True:
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    return client.create_experiment(name, root.as_uri() if root else None, EXPERIMENT_TAGS)
                except MlflowException:
                    # Another run may have been quicker.
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
            if experiment.lifecycle_stage == "active":
                return experiment.experiment_id
            name = f"{wanted}-{next(numbers)}"


def holds_run(database: Path, key: str) -> bool:
    """Whether this file is an MLflow database with that run in it. Creates and migrates nothing."""
    if not database.is_file():
        return False
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=rw", uri=True)) as connection:
            found = connection.execute("SELECT 1 FROM tags WHERE key = ? AND value = ?", (KEY_TAG, key))
            return found.fetchone() is not None
    except sqlite3.Error:
        return False


def _create_database(database: Path) -> None:
    """MLflow's migrations survive neither a rival process nor a kill: run them on a draft, under a lock."""

    def exists() -> bool:
        return database.is_file() and database.stat().st_size > 0

    if exists():
        return
    database.parent.mkdir(parents=True, exist_ok=True)
    draft, lock = (database.with_name(f".{database.name}.{suffix}") for suffix in ("draft", "lock"))
    with FileLock(lock):
        if not exists():
            for leftover in (draft, Path(f"{draft}-journal"), Path(f"{database}-journal")):
                leftover.unlink(missing_ok=True)
            _migrate(draft)
            draft.replace(database)
    lock.unlink(missing_ok=True)  # Safe now: whoever takes a new lock finds the database there.


def _migrate(draft: Path) -> None:
    """Each of hundreds of statements would wait for the disk. A draft need only be there at the end."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from sqlalchemy import event

    def hurry(connection: sqlite3.Connection, record: Any) -> None:
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    class Draft(SqlAlchemyStore):
        @classmethod
        def _get_or_create_engine(cls, *args: Any, **kwargs: Any) -> Any:
            engine = super()._get_or_create_engine(*args, **kwargs)
            engine.dispose()  # It has a connection already.
            event.listen(engine, "connect", hurry)
            return engine

    Draft(sqlite_uri(draft), (draft.parent / "mlruns").as_uri()).engine.dispose()
    with draft.open("rb+") as file:
        os.fsync(file.fileno())


def _probe(uri: str) -> None:
    """Ask once whether the server is up. The client's own requests retry for minutes before they fail."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    try:
        http_request(get_default_host_creds(uri), "/health", "GET", max_retries=0, timeout=PROBE_SECONDS)
    except Exception as error:
        raise ConnectionError("no answer") from error
