import pytest

from tests.truth import IS_TF1


@pytest.fixture(params=["file"] if IS_TF1 else ["file", "ram"])
def url(request, tmp_path, monkeypatch):
    """Of a new folder. Nothing may appear in the working directory."""
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    yield f"file://{tmp_path}/bucket" if request.param == "file" else f"ram://bucket{tmp_path}"
    assert not list((tmp_path / "working").iterdir())
