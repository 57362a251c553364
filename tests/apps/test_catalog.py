import gzip

import pytest

from lidc_agent.apps.catalog import select, shipped
from lidc_agent.apps.definition import read_app
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.resources import Resources
from tests.backends.jobs import SIZE, run, stage

APPS = {app.offer.name: app for app in map(read_app, shipped())}


def versions(have, wanted):
    offers = [Offer("BLAST", version, bytes(32), {}, Resources()) for version in have]
    offers.append(Offer("other", "2.12", bytes(32), {}, Resources()))
    return [offer.version for offer in select(offers, "blast", wanted)]


def test_the_newest_version_comes_first():
    assert versions(["2.9", "", "2.12.1", "dev", "2.12"], None) == ["2.12.1", "2.12", "2.9", "dev", ""]


def test_a_version_picks_itself_or_else_its_releases():
    assert versions(["2.12", "2.12.1"], "2.12") == ["2.12"]
    assert versions(["2.12.0", "2.12.1", "2.120"], "2.12") == ["2.12.1", "2.12.0"]
    assert versions(["2.12"], "2.1") == []


def test_no_shipped_app_claims_a_version():
    assert {str(app.offer) for app in APPS.values()} == {
        "BLAST",
        "Magic-BLAST",
        "command",
        "compress",
        "container",
        "python",
        "script",
    }


def test_only_compress_runs_with_no_programs_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [name for name, app in APPS.items() if LocalBackend(SIZE, Wrapping()).why_not(app) is None] == [
        "compress"
    ]


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 10_000], ids=["empty", "large"])
def test_compress_gives_the_same_bytes_each_time(tmp_path, content):
    source = tmp_path / "données 一.txt"
    source.write_bytes(content)
    packed = []
    for folder in ("first", "second"):
        task = stage(tmp_path / folder, APPS["compress"], files={"input": source})
        assert run(task).outcome == "succeeded"
        packed.append((task.workspace.work / f"{source.name}.gz").read_bytes())
    assert packed[0] == packed[1]
    assert packed[0][4:8] == bytes(4), "the header holds a time"
    assert gzip.decompress(packed[0]) == content
