import pytest

from lidc_agent import LidcError
from lidc_agent.admin import backups
from lidc_agent.client import datasets
from lidc_agent.lake.selection import select
from lidc_agent.protocol.lake import Selection
from tests.lake.scenes import REF, blobs, write
from tests.scenes import pair

KEY = b"-----BEGIN " + b"OPENSSH PRIVATE KEY-----\n" + b"A" * 70


def sent(root, exclude=(), include=()):
    return sorted(select(root, Selection(exclude, include)).files)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (".env", b"TOKEN=1"),
        ("deep/down/.env.production", b"TOKEN=1"),
        ("prod.env", b"TOKEN=1"),
        (".env-local", b"TOKEN=1"),
        (".netrc.bak", b"machine x"),
        ("credentials.json", b"{}"),
        (".ssh/config", b"Host x"),
        (".aws/credentials", b"[default]"),
        (".kube/config", b"users:"),
        (".netrc", b"machine x"),
        (".Renviron", b"KEY=1"),
        ("prj_1234.ngc", b"dbGaP"),
        ("notes.txt", KEY),
        ("account.json", b'{"private_key": "' + KEY.replace(b"\n", b"\\n") + b'"}'),
        (".git/config", b"url = https://ada:hunter2@example.org/x.git"),
    ],
)
def test_a_secret_is_refused_by_name_until_it_is_excluded_or_included(tmp_path, path, content):
    root = write(tmp_path / "data", {"reads.fq": b"x", path: content})
    with pytest.raises(LidcError, match=f"--exclude {path}.*--include {path}"):
        sent(root)
    assert sent(root, exclude=(path,)) == ["reads.fq"]
    assert sent(root, include=(path,)) == sorted([path, "reads.fq"])
    assert sent(root, exclude=(path,), include=("*",)) == ["reads.fq"]


def test_other_hidden_files_are_data(tmp_path):
    files = {
        "a.zarr/.zarray": b"{}",
        ".zattrs": b"{}",
        ".env.example": b"TOKEN=",
        "venv/.env/bin/python": b"x",
        ".git/config": b"url = https://example.org/x.git",
        "parser.py": KEY.partition(b"\n")[0],
        "id_rsa.pub": b"ssh-rsa",
    }
    assert sent(write(tmp_path / "data", files | {".lidc-job-x.json": b"{}"})) == sorted(files)


def test_a_link_to_a_secret_is_refused_and_so_is_a_folder_of_them(tmp_path):
    write(tmp_path, {".aws/credentials": b"x", "data/reads.fq": b"x"})
    (tmp_path / "data/settings.ini").symlink_to("../.aws/credentials")
    (tmp_path / "cloud").symlink_to(".aws")
    with pytest.raises(LidcError, match=r"settings\.ini \(a link to credentials\)"):
        sent(tmp_path / "data")
    with pytest.raises(LidcError, match=r"credentials \(credentials\)"):
        sent(tmp_path / "cloud")


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*.log", ["a/keep", "tmp/x"]),
        ("tmp/", ["a/b/run.log", "a/keep", "run.log"]),
        ("./run.log", ["a/b/run.log", "a/keep", "tmp/x"]),
        ("data/a/b", ["a/keep", "run.log", "tmp/x"]),
        ("a/**/*.log", ["a/keep", "run.log", "tmp/x"]),
        ("**/*.log", ["a/keep", "tmp/x"]),
    ],
)
def test_a_glob_matches_a_name_at_any_depth_or_a_path_from_the_folder(tmp_path, glob, left):
    root = write(tmp_path / "data", dict.fromkeys(["run.log", "a/b/run.log", "a/keep", "tmp/x"], b"x"))
    assert sent(root, exclude=(glob,)) == left


async def test_a_lidc_folder_or_its_backup_is_not_sent_in_any_way(world, tmp_path):
    a, _ = await pair(world)
    backups.back_up(a.folder, write(tmp_path / "data", {"reads": b"x" * 100}) / "saved")
    for folder, kind in ((a.root, "a lidc key"), (tmp_path / "data", "a lidc backup")):
        for sending in (datasets.put, datasets.publish):
            with pytest.raises(LidcError, match=kind):
                await sending(a.session(), folder, REF)
    assert blobs(a) == []
