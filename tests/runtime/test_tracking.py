import io
import logging
import math
import multiprocessing
import os
import pickle
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import lightning as L
import pytest
import torch
from mlflow import MlflowClient
from werkzeug.serving import make_server

from rl_lightning import CheckpointError, ConfigError, MLflowLogger, RLLightningError
from rl_lightning.cli import main
from rl_lightning.cli.sync import run as send_later
from rl_lightning.runtime.tracking import outbox
from rl_lightning.runtime.tracking.records import clean_name
from rl_lightning.runtime.tracking.store import Store, describe, sqlite_uri
from rl_lightning.studies import nesting


class Countdown(L.LightningModule):
    def __init__(self, lr=0.5, fail_in=None):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.tensor(10.0))

    def setup(self, stage):
        if self.hparams.fail_in == "setup":
            raise ConfigError("bad input")

    def training_step(self, batch, index):
        self.logger.log_metrics({"train/weight": self.weight.detach()}, self.global_step)
        if self.hparams.fail_in == "step":
            raise ConfigError("bad step")
        return self.weight * 1

    def test_step(self, batch, index):
        self.log("test/weight", self.weight, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def trainer_with(logger, **options):
    return L.Trainer(logger=logger, max_epochs=1, enable_progress_bar=False, enable_model_summary=False, **options)


def runs(uri=None):
    client = MlflowClient(Store(uri).uri)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def curve(run, name, uri=None):
    points = MlflowClient(Store(uri).uri).get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def short_run(status="success", state=None, step=0, **options):
    logger = MLflowLogger(**options)
    if state:
        logger.load_state_dict(state)
    logger.log_metrics({"loss": 1.0}, step)
    logger.finalize(status)
    return logger


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def quick_batches(monkeypatch):
    monkeypatch.setattr(outbox, "BATCH_SECONDS", 0.05)
    monkeypatch.setattr(outbox, "MAX_RETRY_SECONDS", 0.1)


@pytest.fixture
def warnings_logged(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("rl_lightning")]


class Server:
    """MLflow's own web application on loopback, which can be slowed, frozen, stopped and started."""

    def __init__(self, database):
        self.backend = sqlite_uri(database)
        self.latency = 0.0
        self.hiccups = 0
        self.thawed = threading.Event()
        self.thawed.set()
        # Held without listening while the server is down, so that nothing else can take the port.
        self.socket = self._bind(0)
        self.port = self.socket.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.http = None

    def _bind(self, port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    def _serve(self, environ, start_response):
        from mlflow.server import app

        self.thawed.wait()
        time.sleep(self.latency)
        if self.hiccups and environ["PATH_INFO"].endswith("log-batch"):
            self.hiccups -= 1
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            start_response("503 Service Unavailable", [("Content-Length", "0")])
            return []
        return app(environ, start_response)

    def start(self):
        self.socket.listen()
        self.http = make_server("127.0.0.1", self.port, self._serve, fd=self.socket.fileno())
        self.thread = threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True)
        self.thread.start()

    def stop(self):
        self.thawed.set()
        if self.http:
            self.http.shutdown()
            self.thread.join()
            self.socket.close()
            self.http, self.socket = None, self._bind(self.port)


@pytest.fixture
def server(empty_database, tmp_path, monkeypatch, caplog):
    from mlflow.server import handlers
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    caplog.set_level(logging.WARNING, "werkzeug")
    server = Server(Path(shutil.copy(empty_database, tmp_path / "server.db")))
    monkeypatch.setattr(handlers, "_tracking_store", SqlAlchemyStore(server.backend, "mlflow-artifacts:/"))
    monkeypatch.setattr(handlers, "_artifact_repo", LocalArtifactRepository(str(tmp_path / "served")))
    monkeypatch.setenv("_MLFLOW_SERVER_SERVE_ARTIFACTS", "true")
    yield server
    server.stop()
    server.socket.close()


def test_fit_then_test_share_one_run(database, warnings_logged):
    logger = MLflowLogger(name="first", experiment="mine", tags={"group": "a"})
    trainer, model = trainer_with(logger), Countdown()
    trainer.fit(model, range(3))
    trainer.test(model, range(1), verbose=False)

    [run] = runs()
    assert (run.info.run_id, run.info.run_name, run.info.status) == (logger.run_id, "first", "FINISHED")
    assert logger.experiment.get_experiment(run.info.experiment_id).name == "mine"
    assert curve(run, "train/weight") == [(0, 10.0), (1, 9.5), (2, 9.0)]
    assert run.data.metrics["test/weight"] == 8.5
    assert run.data.params == {"lr": "0.5", "fail_in": "None"}
    assert (run.data.tags["group"], run.data.tags["version.lightning"]) == ("a", L.__version__)
    assert "mlflow.source.git.commit" not in run.data.tags
    logger.finalize("success")
    assert os.listdir(trainer.log_dir) == ["checkpoints"]
    assert not warnings_logged()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mlflow-s")]


def test_bad_input_found_in_setup_leaves_nothing():
    with pytest.raises(ConfigError):
        trainer_with(MLflowLogger()).fit(Countdown(fail_in="setup"), range(3))
    assert os.listdir() == []


def test_an_exception_fails_the_run(database):
    with pytest.raises(ConfigError):
        trainer_with(MLflowLogger()).fit(Countdown(fail_in="step"), range(3))
    assert [run.info.status for run in runs()] == ["FAILED"]


FRESH_PROCESS = """
import os, random, sys
import numpy, torch
from rl_lightning import MLflowLogger

def generators():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

before = generators()
logger = MLflowLogger()
logger.experiment, logger.state_dict(), logger.finalize("failed")
assert "mlflow" not in sys.modules and os.listdir() == ["notes.txt"]

logger.log_metrics({"loss": 2.0}, 7)
while "mlflow" not in sys.modules:
    pass
if (child := os.fork()) == 0:
    os._exit(0 if hasattr(sys.modules["mlflow"], "set_telemetry_client") else 1)
assert os.waitpid(child, 0)[1] == 0, "forked in the middle of the import"
logger.finalize("success")

import mlflow
assert generators() == before and not mlflow.is_tracking_uri_set() and mlflow.active_run() is None
assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true" and os.environ["MLFLOW_MODEL_CATALOG_URI"] == ""
logger.log_artifact("notes.txt", "texts")  # Left for the exit to send.
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fresh_process_in_an_awkward_folder_is_lazy_silent_and_undisturbed(monkeypatch):
    folder = Path("a b%20c?d#é").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("notes.txt").write_text("hello")
    Path("../script.py").write_text(FRESH_PROCESS)
    result = subprocess.run([sys.executable, "../script.py"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

    [run] = runs()
    assert (run.info.status, curve(run, "loss")) == ("FINISHED", [(7, 2.0)])
    assert (folder / "mlruns" / run.info.run_id / "artifacts/texts/notes.txt").read_text() == "hello"
    assert sorted(os.listdir()) == ["lightning_logs", "mlflow.db", "mlruns", "notes.txt"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_runs_start_at_once_on_a_database_whose_first_creator_was_killed():
    context = multiprocessing.get_context("fork")
    victim = context.Process(target=short_run)
    victim.start()
    wait_until(lambda: any(draft.stat().st_size for draft in Path().glob(".mlflow.db.draft")))
    victim.kill()
    victim.join()
    assert not Path("mlflow.db").exists()

    rivals = [context.Process(target=short_run, kwargs={"name": name}) for name in "abcd"]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    found = runs()
    assert sorted((run.info.run_name, run.info.status) for run in found) == [(n, "FINISHED") for n in "abcd"]
    assert len({run.info.experiment_id for run in found}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tracking_uri": "htp://me:secret@127.0.0.1"}, "'htp://127.0.0.1' has the unknown scheme 'htp'"),
        ({"tracking_uri": "file:./mlruns"}, "file store"),
        ({"tracking_uri": "mlruns"}, "file store"),
        ({"tracking_uri": "http://"}, "no host"),
        ({"tracking_uri": "sqlite://mlflow.db"}, "no database file"),
        ({"tracking_uri": "sqlite://runs/mlflow.db"}, "no database file"),
        ({"tracking_uri": "sqlite:mlflow.db"}, "no database file"),
        ({"tracking_uri": "sqlite://C:/mlflow.db"}, "no database file"),
        ({"tracking_uri": "sqlite:///:memory:"}, "no database file"),
        ({"experiment": " "}, "experiment must be"),
        ({"tags": ["a"]}, "tags must be"),
    ],
)
def test_unusable_arguments_are_refused_up_front(options, message):
    with pytest.raises(ConfigError, match=message):
        MLflowLogger(**options)


def test_the_argument_beats_the_variable_which_beats_the_default(monkeypatch, tmp_path):
    assert MLflowLogger().store.database == tmp_path / "mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///variable.db")
    assert MLflowLogger().store.database == tmp_path / "variable.db"
    assert MLflowLogger(tracking_uri="sqlite:///argument.db").store.database == tmp_path / "argument.db"


@pytest.mark.parametrize("name", ["a b", "50%", "a%20b", "what?", "#1", "a+b@c:d", "é"])
def test_a_database_is_opened_where_its_path_says(name, database, tmp_path):
    path = database.rename(tmp_path / f"{name}.db")
    store = Store(f"{sqlite_uri(Path(path.name))}?timeout=9")
    assert (store.database, store.uri) == (path, f"{sqlite_uri(path)}?timeout=9")
    store.connect().create_experiment("mine")
    assert list(tmp_path.glob("*.db")) == [path]
    with closing(sqlite3.connect(path)) as connection:
        assert ("mine",) in connection.execute("SELECT name FROM experiments").fetchall()


def test_telemetry_is_off_unless_the_user_turned_it_on(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    MLflowLogger()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    MLflowLogger()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "false"


def test_parameters_are_flattened_cleaned_and_name_the_run(database):
    logger = MLflowLogger()
    data = {"env": "Maze-v0", "kwargs": {"a[0]": 1, "db": "mysql://me:secret@db/x"}, "wrappers": []}
    logger.log_hyperparams({"model": "rl_lightning.PPO", "data": data, "_instantiator": "x"})
    logger.log_hyperparams({"many": dict.fromkeys(range(150), 0), "long": "x" * 7000, "make": short_run})
    logger.finalize("success")

    [run] = runs()
    assert run.info.run_name.startswith("ppo-Maze-v0-20")
    assert {name: value for name, value in run.data.params.items() if not name.startswith("many.")} == {
        "model": "rl_lightning.PPO",
        "data.env": "Maze-v0",
        "data.kwargs.a_0_": "1",
        "data.kwargs.db": "mysql://db/x",
        "data.wrappers": "[]",
        "long": "x" * 6000,
        "make": "short_run",
    }
    assert len(run.data.params) == 157


def test_no_name_or_value_blocks_the_rest(database, warnings_logged):
    names = {"r@10%": "r_10_", "/a": "a", "b//c/": "b/c", "../d": "d", "..e": "__e", "": "_", "é": "é"}
    logger = MLflowLogger()
    logger.log_metrics(dict.fromkeys(names, 1.0) | {"n" * 300: 1.0, "nan": math.nan, "text": "x"}, 1)
    logger.log_metrics({"text": "y"}, 2)
    logger._outbox.put("metrics", ("refused!", 1.0, 0, 0))  # As a stricter server might refuse any name.
    for step in range(1200):
        logger.log_metrics({"long": step}, step)
    logger.finalize("success")

    [run] = runs()
    assert set(run.data.metrics) == {*names.values(), clean_name("n" * 300), "nan", "long"}
    assert curve(run, "long") == [(step, step) for step in range(1200)]
    assert [("'text'" in text, "'refused!'" in text) for text in warnings_logged()] == [(1, 0), (0, 1)]


def test_artifacts(database, warnings_logged):
    logger = MLflowLogger()
    with pytest.raises(ConfigError, match="does not exist"):
        logger.log_artifact("best.ckpt")
    Path("best.ckpt").write_text("old")
    with pytest.raises(ConfigError, match="relative path"):
        logger.log_artifact("best.ckpt", "../up")
    logger.log_artifact("best.ckpt")
    Path("draft").write_text("new")
    Path("draft").replace("best.ckpt")
    logger.log_artifact("best.ckpt")
    logger.finalize("success")
    assert Path("mlruns", logger.run_id, "artifacts/best.ckpt").read_text() == "new"


def test_git_commit_and_dirty_flag(database):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    Path("code.py").write_text("1")
    git("init", "-q"), git("add", "code.py"), git("commit", "-qm", "first")
    state = short_run().state_dict()
    Path("code.py").write_text("22")
    short_run(state=state)

    tags = runs()[0].data.tags
    assert tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD")
    assert tags["mlflow.source.git.dirty"] == "false"
    assert tags["changed.mlflow.source.git.dirty"] == "false -> true"


def test_the_client_is_at_hand(database):
    logger = MLflowLogger()
    logger.experiment.log_text(logger.run_id, "hello", "note.txt")
    logger.finalize("success")
    assert Path("mlruns", runs()[0].info.run_id, "artifacts/note.txt").read_text() == "hello"


def test_other_ranks_do_nothing(monkeypatch):
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 1)
    logger = short_run()
    logger.log_hyperparams({"a": 1})
    logger.experiment.log_text(logger.run_id, "hello", "note.txt")
    assert os.listdir() == []


def test_resume_continues_the_run_and_records_changes(database):
    first = MLflowLogger()
    file = io.BytesIO()
    torch.save(first.state_dict(), file)  # Before the store has answered.
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    first.log_hyperparams({"data": {"total_steps": 100}, "lr": 1})
    first.log_metrics({"loss": 3.0}, 100)
    first.finalize("killed")

    for total_steps in (200, 200, 300):
        logger = MLflowLogger()
        logger.load_state_dict(state)
        logger.log_hyperparams({"data": {"total_steps": total_steps}, "lr": 1})
        logger.log_metrics({"loss": 2.0}, total_steps)
        wait_until(lambda: runs()[0].info.status == "RUNNING")
        logger.finalize("success")

    [run] = runs()
    assert (run.info.status, run.data.params["data.total_steps"]) == ("FINISHED", "100")
    changes = {name: value for name, value in run.data.tags.items() if name.startswith("changed.")}
    assert changes == {"changed.data.total_steps": "100 -> 200 -> 300"}
    assert [step for step, _ in curve(run, "loss")] == [100, 200, 200, 300]


def test_killed_outlasts_lightnings_failed_and_a_later_test(database):
    logger = short_run("killed")
    logger.log_metrics({"loss": 0.5}, 1)
    logger.finalize("failed")
    tester = MLflowLogger()
    tester.load_state_dict(logger.state_dict())
    trainer_with(tester).test(Countdown(), range(1), verbose=False)

    [run] = runs()
    assert (run.info.status, run.data.metrics["test/weight"]) == ("KILLED", 10.0)


def test_a_pickled_copy_logs_to_the_same_run(database):
    logger = MLflowLogger()
    logger.log_metrics({"loss": 1.0}, 1)
    copy = pickle.loads(pickle.dumps(logger))
    logger.finalize("success")
    copy.log_metrics({"loss": 2.0}, 2)
    copy.finalize("success")
    assert [curve(run, "loss") for run in runs()] == [[(1, 1.0), (2, 2.0)]]


def test_a_deleted_or_unknown_run_or_experiment_gets_a_successor(database):
    client = MlflowClient(sqlite_uri(database))
    first = short_run(name="mine")
    client.delete_run(first.run_id)
    second = short_run(state=first.state_dict())
    assert [(run.info.run_id, run.info.run_name) for run in runs()] == [(second.run_id, "mine")]

    client.delete_experiment(runs()[0].info.experiment_id)
    short_run(state=second.state_dict())
    short_run(state=second.state_dict() | {"key": "a" * 32, "run_id": "b" * 32})
    assert [client.get_experiment(run.info.experiment_id).name for run in runs()] == ["rl-lightning-2"] * 2


def test_a_run_that_is_deleted_meanwhile_leaves_its_parameters_to_its_successor(database):
    logger = MLflowLogger()
    logger.log_hyperparams({"lr": 1})
    logger.experiment.delete_run(logger.run_id)
    logger.log_metrics({"speed>1": 3, "speed<1": 7, "speed_1": 9})
    logger.finalize("success")
    [run] = runs()
    assert (run.data.params, sorted(run.data.metrics.values())) == ({"lr": "1"}, [3, 7, 9])
    assert run.data.metrics["speed_1"] == 9


def test_mlflows_variables_place_a_run(database, monkeypatch):
    client = MlflowClient(sqlite_uri(database))
    # As `mlflow ui` makes one.
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", served := client.create_experiment("served", "mlflow-artifacts:/7"))
    logger = MLflowLogger()
    logger.log_artifact(__file__)
    logger.finalize("success")
    assert client.get_run(logger.run_id).info.experiment_id == served
    assert Path("mlartifacts/7", logger.run_id, "artifacts", Path(__file__).name).exists()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    assert [MLflowLogger(**given).experiment_name for given in ({}, {"experiment": "mine"})] == ["team", "mine"]
    monkeypatch.setenv("MLFLOW_RUN_ID", given := client.create_run(served).info.run_id)
    assert short_run().run_id == given
    assert client.get_run(short_run().run_id).data.tags["mlflow.parentRunId"] == given


def test_a_locked_database_is_named_as_the_cause():
    text = "(raised as a result of Query-invoked autoflush)\n(sqlite3.OperationalError) database is locked\n[SQL: ...]"
    assert describe(RuntimeError(text)) == "database is locked"


def test_a_failing_server_does_not_hold_up_a_sweep(server, monkeypatch, warnings_logged):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    monkeypatch.setattr(nesting, "DEADLINE_SECONDS", 0.1)
    server.hiccups = 2
    server.start()
    nest = nesting.Nesting("mine")
    assert [nest.open(name, None, {"a": 1}) for name in "ab"] == [None, None]
    nest._request.join()
    assert len(warnings_logged()) == 1


@pytest.mark.parametrize("damage", [{"key": "../x"}, {"key": None}, {"database": 3}])
def test_a_damaged_state_is_refused(damage):
    with pytest.raises(CheckpointError, match="damaged"):
        MLflowLogger().load_state_dict(MLflowLogger().state_dict() | damage)


def test_resume_from_another_folder_finds_the_database_unless_a_store_is_named(database, monkeypatch):
    state = short_run().state_dict()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    short_run(state=state, step=1)
    assert not Path("mlflow.db").exists()

    shutil.copy(database, "named.db")
    short_run(state=state, step=2, tracking_uri="sqlite:///named.db")
    shutil.copy(database, "mlflow.db")
    short_run(state=state, step=3)
    for uri, steps in {
        sqlite_uri(database): [0, 1],
        "sqlite:///named.db": [0, 1, 2],
        None: [0, 1, 3],
    }.items():
        assert [[step for step, _ in curve(run, "loss", uri)] for run in runs(uri)] == [steps]


def test_an_unusable_database_or_folder_costs_one_warning(database, warnings_logged):
    Path("file").touch()
    logger = MLflowLogger()
    logger.spool_dir = "file/run"
    logger.log_metrics({"loss": 1.0})
    logger.finalize("success")
    assert (runs()[0].data.metrics, warnings_logged()) == ({"loss": 1.0}, [])

    Path("broken.db").write_text("not a database" * 100)
    logger = short_run(tracking_uri="sqlite:///broken.db")
    assert len(warnings_logged()) == 1
    main(["sync", str(logger.spool_dir)])
    assert [run.data.metrics for run in runs()] == [{"loss": 1.0}] * 2


def test_a_slow_server_that_goes_down_and_returns_gets_everything(server, warnings_logged, capsys):
    server.latency = 0.2
    server.start()
    logger = MLflowLogger(tracking_uri=server.uri)
    started = time.monotonic()
    for step in range(100):
        logger.log_metrics({"loss": step}, step)
    assert time.monotonic() - started < 100 * server.latency / 10
    unsent = logger.spool_dir / "mlflow-unsent"
    wait_until(lambda: [len(curve(run, "loss", server.backend)) for run in runs(server.backend)] == [100])
    wait_until(lambda: not os.listdir(unsent))

    server.stop()
    Path("best.ckpt").write_text("weights")
    logger.log_artifact("best.ckpt")
    for step in range(100, 110):
        logger.log_metrics({"loss": step}, step)
        time.sleep(0.03)
    wait_until(warnings_logged)
    server.latency = 0.0
    server.start()
    wait_until(lambda: not os.listdir(unsent))
    logger.finalize("success")

    [run] = runs(server.backend)
    assert curve(run, "loss", server.backend) == [(step, step) for step in range(110)]
    assert [file.read_text() for file in Path("served").rglob("best.ckpt")] == ["weights"]
    assert (run.info.status, len(warnings_logged()), capsys.readouterr().out) == ("FINISHED", 1, "")


def test_a_retried_request_leaves_the_global_generator_alone(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    server.hiccups = 2  # The first retry has no jitter.
    server.start()
    before = random.getstate()
    short_run(tracking_uri=server.uri)
    assert (server.hiccups, runs(server.backend)[0].data.metrics) == (0, {"loss": 1.0})
    assert random.getstate() == before


def test_what_a_dead_server_missed_is_sent_on_resume(server, database, warnings_logged):
    uri = server.uri.replace("//", "//me:secret@")
    logger = short_run("killed", tracking_uri=uri)
    with pytest.raises(RLLightningError, match="has not opened the run"):
        logger.experiment.get_run(logger.run_id)
    logger.finalize("success")
    state = logger.state_dict()
    [warning] = warnings_logged()
    kept = "".join(file.read_text() for file in logger.spool_dir.rglob("*.json"))
    assert "secret" not in warning + kept
    assert "127.0.0.1" not in str(state)

    server.start()
    short_run(state=state, step=5)  # No server is named, so none is contacted and its data stays.
    assert (runs(server.backend), curve(runs()[0], "loss")) == ([], [(5, 1.0)])
    assert "MLFLOW_TRACKING_URI" in warnings_logged()[1]

    short_run(state=state, step=1, tracking_uri=uri)
    [run] = runs(server.backend)
    assert (run.info.status, curve(run, "loss", server.backend)) == ("FINISHED", [(0, 1.0), (1, 1.0)])


def test_what_a_dead_server_missed_can_be_sent_from_a_moved_folder(server):
    logger = MLflowLogger(name="late", tracking_uri=server.uri)
    logger.spool_dir = "run"
    Path("run").mkdir()
    for name in ("config.yaml", "gone.txt"):
        Path("run", name).write_text(name)
        logger.log_artifact(Path("run", name))
    logger.log_metrics({"loss": 1.0}, 4)
    logger.finalize("killed")
    Path("run/gone.txt").unlink()
    Path("run").rename("moved")

    with pytest.raises(ConfigError, match="meant for a server"):
        send_later(["moved"])
    with pytest.raises(RLLightningError, match="no answer"):
        send_later(["moved", "--tracking_uri", server.uri])
    server.start()
    send_later(["moved", "--tracking_uri", server.uri])

    [run] = runs(server.backend)
    assert (run.info.run_name, run.info.status, run.data.metrics) == ("late", "KILLED", {"loss": 1.0})
    assert [file.name for file in Path("served").rglob("*.*")] == os.listdir("moved") == ["config.yaml"]


def test_a_frozen_server_holds_neither_memory_nor_the_end_of_the_run(server, monkeypatch, warnings_logged):
    monkeypatch.setattr(outbox, "SERVER_WAIT_SECONDS", 0.1)
    server.thawed.clear()
    server.start()
    logger = MLflowLogger(tracking_uri=server.uri)
    for step in range(3):
        logger.log_metrics({"loss": step}, step)
        wait_until(lambda: not logger._outbox._queue)
    sender = logger._outbox._sender
    logger.finalize("success")
    assert (logger.run_id, len(warnings_logged())) == (None, 1)

    server.thawed.set()
    sender.join()
    assert [curve(run, "loss", server.backend) for run in runs(server.backend)] == [[(0, 0), (1, 1), (2, 2)]]


def test_tensorboard_and_wandb_log_beside_mlflow_by_one_flag_each(cli, monkeypatch, database):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = "fit --model A2C --data.env CartPole-v1 --data.total_steps 20 --data.val_every 20 --data.val_episodes 1"
    code, _, error = cli(f"{run} --trainer.logger+ TensorBoardLogger --trainer.logger+ WandbLogger")
    wandb.finish()
    wandb.teardown()
    assert code == 0, error
    events = EventAccumulator("lightning_logs/version_0").Reload()
    assert [point.step for point in events.Scalars("val/return")] == [0, 20]
    assert b"val/return" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert "val/return" in MlflowClient(sqlite_uri(database)).search_runs(["1"])[0].data.metrics
