import json

import pytest

from graphlathe.errors import InvalidOptions
from graphlathe.support import files


def make(path, kind, text):
    if kind == "bundle":
        path.mkdir()
        (path / "manifest.json").write_text(json.dumps({"graphlathe": "0.1.0", "files": [text]}))
        path = path / text
    path.write_text(text)


def contents(path):
    return sorted(item.name for item in path.iterdir()) if path.is_dir() else path.read_text()


@pytest.mark.parametrize("exchange", [True, False])
@pytest.mark.parametrize("new", ["file", "bundle"])
@pytest.mark.parametrize("old", ["file", "bundle", None])
def test_a_result_replaces_an_earlier_one(tmp_path, monkeypatch, old, new, exchange):
    if not exchange:  # as on a file system that cannot exchange two names
        monkeypatch.setattr(files, "_RENAME_EXCHANGE", -1)
    if old:
        make(tmp_path / "out", old, "old")
    with files.replacing(tmp_path / "out") as path:
        make(path, new, "new")
    assert contents(tmp_path / "out") == ("new" if new == "file" else ["manifest.json", "new"])
    assert contents(tmp_path) == ["out"]


def test_a_failure_keeps_the_earlier_result(tmp_path):
    make(tmp_path / "out", "file", "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "out") as path:
        path.write_text("half")
        raise KeyboardInterrupt
    assert (contents(tmp_path), contents(tmp_path / "out")) == (["out"], "old")


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_of_other_files_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"name": "my web app"}')
    with pytest.raises(InvalidOptions, match="holds other files"), files.replacing(tmp_path):
        pytest.fail("the work should not start")
    assert contents(tmp_path) == [name]


def test_a_file_that_the_user_put_into_a_bundle_is_never_lost(tmp_path):
    (tmp_path / "manifest.json").write_text('{"graphlathe": "0.1.0", "files": {"a/b": {}}}')
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b").write_text("listed")
    files.check_replaceable(tmp_path)
    (tmp_path / "a/model.pt2").write_text("mine")
    with pytest.raises(InvalidOptions, match=r"a/model\.pt2"):
        files.check_replaceable(tmp_path)


def test_a_link_keeps_pointing_at_the_result(tmp_path):
    make(tmp_path / "real", "file", "old")
    (tmp_path / "link").symlink_to("real")
    with files.replacing(tmp_path / "link") as path:
        path.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert contents(tmp_path / "real") == "new"
