import os

import pytest

from gpuledger.api import address
from gpuledger.client import SocketDenied


@pytest.fixture
def folders(tmp_path_factory, monkeypatch):
    """The node's folder, which cannot be made until its parent is, and the user's own."""
    root = tmp_path_factory.mktemp("a")
    shared, private = root / "run" / "gpuledger", root / "own"
    monkeypatch.delenv("GPULEDGER_SOCKET", raising=False)
    monkeypatch.setattr(address, "_SHARED_FOLDER", str(shared))
    monkeypatch.setattr(address, "private_folder", lambda: str(private))
    return shared, private


def folder_of(given=None):
    return os.path.dirname(address.socket_path(given))


def test_the_private_folder_is_only_for_where_the_nodes_cannot_be_made(folders):
    shared, private = folders
    assert folder_of() == str(private)
    shared.parent.mkdir()
    assert folder_of() == str(shared)
    shared.mkdir(mode=0)
    assert folder_of() == str(shared)
    shared.chmod(0o700)


def test_a_flag_beats_the_variable_which_beats_the_default(folders, monkeypatch):
    monkeypatch.setenv("GPULEDGER_SOCKET", "/variable/s")
    assert (folder_of("/flag/s"), folder_of()) == ("/flag", "/variable")


def test_a_private_folder_that_others_can_enter_is_refused(folders):
    _, private = folders
    private.mkdir(mode=0o700)
    assert folder_of() == str(private)
    private.chmod(0o755)
    with pytest.raises(SocketDenied, match="mode 0700"):
        folder_of()
