import shutil

import pytest
from release import fixture


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The release's files, only to be read."""
    return fixture.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture
def root(released, tmp_path):
    """A copy of them to run commands in."""
    return shutil.copytree(released, tmp_path / "a user's folder")
