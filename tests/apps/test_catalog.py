import gzip
import os
import subprocess
from pathlib import Path

import pytest

from lidc_agent.apps.catalog import select, shipped
from lidc_agent.apps.definition import read_app
from lidc_agent.apps.params import check_file, check_request
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.resources import Resources
from tests.backends.jobs import SIZE, run, stage
from tests.requirements import missing, need_program

APPS = {app.offer.name: app for app in map(read_app, shipped())}
GENOMES = {
    "query": "/usr/share/doc/bowtie2/examples/reference/lambda_virus.fa.gz",
    "reference": "/usr/share/doc/bowtie/examples/genomes/NC_008253.fna.gz",
}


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


@pytest.mark.parametrize("evalue", [None, "1e-300"])
def test_blast_gives_what_blastn_gives(tmp_path, evalue):
    files = {}
    for param, packed in GENOMES.items():
        if not Path(packed).exists():
            missing("bowtie-examples or bowtie2-examples")
        files[param] = tmp_path / f"my {param}.fa"
        files[param].write_bytes(gzip.decompress(Path(packed).read_bytes()))
        check_file(APPS["BLAST"].offer, param, param, files[param])
    command = [need_program("blastn"), "-query", files["query"], "-subject", files["reference"]]
    command += ["-outfmt", "6", *(["-evalue", evalue] if evalue else [])]
    expected = subprocess.check_output(command, env=os.environ | {"BLAST_USAGE_REPORT": "false"})

    task = stage(tmp_path, APPS["BLAST"], {"evalue": (evalue,)} if evalue else {}, files)
    assert run(task).outcome == "succeeded"
    assert (task.workspace.work / "hits.tsv").read_bytes() == expected != b""


def test_blast_refuses_the_evalue_that_blastn_would():
    with pytest.raises(UsageError, match="evalue"):
        check_request(APPS["BLAST"].offer, {"query": ("q",), "reference": ("r",), "evalue": ("0",)})


def test_magic_blast_refuses_a_bad_accession():
    with pytest.raises(UsageError, match="not an SRA run accession"):
        check_request(APPS["Magic-BLAST"].offer, {"sra": ("kidney",), "reference": ("r",)})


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
