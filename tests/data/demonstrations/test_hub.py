"""Downloads, from a stand-in for the hub on loopback that serves the recorded datasets."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from rl_lightning import DemonstrationError
from tests.data.demonstrations.writing import table_of
from tests.support import RECORDED

COMMIT = "c" * 40
REPOSITORIES = {"robots/push": ("v2.1", "lerobot-v2.1-video"), "robots/swing": ("main", "pendulum-v0")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.partition("?")[0].removeprefix("/api").split("/"):
            case ["", "datasets", owner, name, verb, revision, *rest] if f"{owner}/{name}" in REPOSITORIES:
                tag, folder = REPOSITORIES[f"{owner}/{name}"]
            case _:
                return self.answer(b"", "RepoNotFound")
        paths = (path for path in (RECORDED / folder).rglob("*") if path.is_file())
        files = {path.relative_to(RECORDED / folder).as_posix(): path.read_bytes() for path in paths}
        if revision not in (tag, COMMIT):
            return self.answer(b"", "RevisionNotFound")
        if verb == "resolve":
            if self.server.lost in (file := "/".join(rest)):
                return self.answer(b"", "EntryNotFound")
            self.server.sent += [file] if self.command == "GET" else []
            return self.answer(files[file])
        tree = [{"type": "file", "path": path, "size": len(each), "oid": digest(each)} for path, each in files.items()]
        about = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
        return self.answer(json.dumps(tree if verb == "tree" else about).encode())

    do_HEAD = do_GET

    def answer(self, body, error=""):
        self.send_response(404 if error else 200)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.lost, address = [], "nothing", f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_the_chosen_episodes_and_cameras_are_fetched_and_they_then_open_offline(hub, monkeypatch):
    # A clone of LeRobot has the name of the account that publishes its datasets.
    Path("robots").mkdir()
    arguments = {"demo_episodes": [3], "drop_observations": ["images.wrist"]}
    assert table_of("robots/push", **arguments).rows_of(3)["observation.images.top"].shape == (11, 48, 64, 3)
    assert sorted(name for name in hub.sent if not name.startswith("meta/")) == [
        "data/chunk-000/episode_000003.parquet",
        "videos/chunk-000/observation.images.top/episode_000003.mp4",
    ]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(table_of("robots/push", **arguments)) == 10
    with pytest.raises(DemonstrationError, match=r"hub did not give .*episode_000004.parquet"):
        table_of("robots/push", demo_episodes=[4])


def test_another_format_is_fetched_whole(hub):
    assert len(table_of("robots/swing")) == 48


def test_what_the_hub_lacks_is_named(hub):
    for name in ("robots/pull", "robots/push@old"):
        with pytest.raises(DemonstrationError, match=f"{name} do not exist here, and the hub did not give them"):
            table_of(name)
    hub.lost = "wrist"
    with pytest.raises(DemonstrationError, match=r"is missing.*drop_observations '\[images.wrist\]'"):
        table_of("robots/push", demo_episodes=1)
