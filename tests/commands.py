"""Fixtures that run command lines."""

import shlex
import sys
from pathlib import Path

import pytest

from rl_lightning.cli import main
from rl_lightning.cli.yaml_io import read_yaml


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and returns its exit code, output and errors."""

    def run(line):
        capsys.readouterr()
        try:
            main(shlex.split(line))
            code = 0
        except SystemExit as end:
            code = end.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def resolved(cli):
    """The config that a command line resolves to."""

    def run(flags, command="fit"):
        code, out, err = cli(f"{command} {flags} --print_config")
        assert code == 0, err
        return read_yaml(out, "the printed config").plain()

    return run


@pytest.fixture
def refused(cli):
    """The one line with which a command is refused, leaving nothing behind."""

    def run(line, code=2):
        before = set(Path().iterdir())
        got, out, err = cli(line)
        assert (got, out, len(err.splitlines())) == (code, "", 1), err
        assert {path.name for path in set(Path().iterdir()) - before} <= {"__pycache__"}
        return err

    return run


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    """Forget the folder and the `my_*` modules that a test's commands imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
