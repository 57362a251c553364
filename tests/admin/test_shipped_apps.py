"""Copies of shipped apps follow the release, unless their admin has edited them."""

import shutil

import pytest

from lidc_agent.admin import shipped_apps
from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps.catalog import FIRST_RELEASE, shipped
from lidc_agent.apps.definition import read_app
from lidc_agent.folder.layout import Folder
from tests.processes import eventually, unpack_genomes
from tests.requirements import need_program

SHIPPED = {path.stem: path for path in shipped()}
OLD_BLAST = (FIRST_RELEASE / "BLAST.toml").read_text()


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path / "agent")
    folder.apps.mkdir(parents=True)
    folder.settings_path.write_text("")
    return folder


@pytest.mark.parametrize("old", sorted(FIRST_RELEASE.glob("*.toml")), ids=lambda path: path.stem)
def test_a_copy_from_the_first_release_is_replaced_and_takes_its_waiting_jobs(folder, old):
    copy = shutil.copy(old, folder.apps / "any name.toml")
    apps = ShippedApps(folder)
    apps.update()
    assert (copy.read_bytes(), apps.warnings()) == (SHIPPED[old.stem].read_bytes(), [])
    assert apps.read(copy).offer.serves(read_app(old).offer.edition)


def test_a_copy_that_came_through_a_partner_is_replaced(folder):
    copy = folder.apps / "BLAST.toml"
    copy.write_text(read_app(FIRST_RELEASE / "BLAST.toml").definition())
    ShippedApps(folder).update()
    assert copy.read_bytes() == SHIPPED["BLAST"].read_bytes()


def test_a_copy_from_this_release_follows_a_later_one(sites, tmp_path, monkeypatch):
    folder = Folder(sites.org("a", start=False).dir)
    later = tmp_path / "compress.toml"
    later.write_text(SHIPPED["compress"].read_text().replace("compresslevel=6", "compresslevel=9"))
    monkeypatch.setattr(shipped_apps, "shipped", lambda: [later])
    apps, copy = ShippedApps(folder), folder.apps / "compress.toml"
    apps.update()
    assert copy.read_text() == later.read_text()
    assert apps.read(copy).offer.serves(read_app(SHIPPED["compress"]).offer.edition)


def test_a_copy_with_a_version_or_site_of_its_own_stays_and_runs_the_new_definition_with_them(folder):
    copy, apps = folder.apps / "BLAST.toml", ShippedApps(folder)
    copy.write_text(text := f'version = "2.12"\n{OLD_BLAST}setup = ["module load blast"]  # ours\n')
    apps.update()
    app = apps.read(copy)
    assert (copy.read_text(), app.command) == (text, read_app(SHIPPED["BLAST"]).command)
    assert (str(app.offer), app.site.setup) == ("BLAST@2.12", ("module load blast",))
    assert app.offer.serves(read_app(copy).offer.edition)
    assert "`lidc apps add BLAST` brings the file up to date" in apps.warnings()[0]


@pytest.mark.parametrize("edit", [('"1GiB"', '"8GiB"'), ('"6"', '"7"')])
def test_an_edited_copy_runs_as_it_is_and_its_admin_is_told_that_it_is_outdated(folder, edit):
    copy, apps = folder.apps / "BLAST.toml", ShippedApps(folder)
    copy.write_text(text := OLD_BLAST.replace(*edit))
    apps.update()
    assert (copy.read_text(), apps.read(copy)) == (text, read_app(copy))
    assert "an edited copy of an earlier release's BLAST" in apps.warnings()[0]


@pytest.mark.parametrize(
    "text", [SHIPPED["BLAST"].read_text().replace('"1GiB"', '"8GiB"'), 'name = "BLAST"\ncommand = ["ours"]\n']
)
def test_an_edit_of_this_release_or_the_sites_own_app_is_left_in_peace(folder, text):
    copy, apps = folder.apps / "BLAST.toml", ShippedApps(folder)
    copy.write_text(text)
    apps.update()
    assert (copy.read_text(), apps.read(copy), apps.warnings()) == (text, read_app(copy), [])


def test_doctor_names_an_outdated_copy_and_apps_add_updates_it_with_its_site_table(sites):
    need_program("blastn")
    site = sites.org("a", apps={"mine.toml": OLD_BLAST + 'setup = ["true"]\n'}, start=False)
    assert "lidc apps add BLAST" in site.lidc("doctor").stdout
    site.lidc("apps", "add", "blast", "--yes")
    [copy] = (site.dir / "apps").iterdir()
    assert (read_app(copy).offer, read_app(copy).site.setup) == (read_app(SHIPPED["BLAST"]).offer, ("true",))
    assert "lidc apps add" not in site.lidc("doctor").stdout


def test_a_batch_that_waits_while_its_cluster_is_upgraded_runs(sites, tmp_path):
    expected = unpack_genomes(tmp_path)
    a, b = sites.org("a", apps={}), sites.org("b", apps={}, start=False)
    before = OLD_BLAST.replace("with blastn", "with an earlier blastn")
    (b.dir / "apps/BLAST.toml").write_text(before)
    sites.connect(a, b.start())
    eventually(lambda: a.json("apps"))
    b.stop()
    batch = a.lidc("submit", "BLAST", "--each", "query=lambda*.fa", "reference=ecoli.fa").stdout.strip()
    # Only now does the agent know this definition as one that a release shipped.
    (b.dir / "state/shipped/BLAST/before.toml").write_text(before)
    b.start()
    a.lidc("wait", batch)
    a.lidc("fetch", batch, "--out", "out")
    assert (tmp_path / "out/lambda/hits.tsv").read_bytes() == expected
    assert (b.dir / "apps/BLAST.toml").read_bytes() == SHIPPED["BLAST"].read_bytes()
