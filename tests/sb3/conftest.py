import zipfile

import pytest

from tests.conftest import ROOT

RECORDED = ROOT / "tests/recorded/sb3.zip"


@pytest.fixture
def saved():
    """Puts the recorded files of one model into the test's folder, and returns the model's name."""

    def unpack(name):
        with zipfile.ZipFile(RECORDED) as archive:
            archive.extractall(members=[each for each in archive.namelist() if each.startswith(f"{name}.")])
        return f"{name}.zip"

    return unpack
