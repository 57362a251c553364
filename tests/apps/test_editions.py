from msgspec.structs import replace

from lidc_agent.apps.definition import read_app
from lidc_agent.matching.offers import offers_for
from lidc_agent.protocol.request import Request


def offer(tmp_path, program):
    (tmp_path / "x.toml").write_text(f'name = "x"\nversion = "1.0"\ncommand = ["{program}"]\n')
    return read_app(tmp_path / "x.toml").offer


def test_an_edited_command_is_another_edition_under_the_same_version(tmp_path):
    before, after = offer(tmp_path, "true"), offer(tmp_path, "false")
    assert offers_for([before, after], Request("x", edition=before.edition)) == [before]


def test_a_job_stored_with_a_version_as_its_edition_finds_its_offer(tmp_path):
    found = offer(tmp_path, "true")
    assert offers_for([found], Request("x", edition="1.0")) == [found]
    assert offers_for([found], Request("x", edition="2.0")) == []


def test_a_job_of_a_replaced_edition_finds_the_replacement(tmp_path):
    before = offer(tmp_path, "true")
    after = replace(offer(tmp_path, "false"), replaces=(before.digest,))
    assert offers_for([after], Request("x", edition=before.edition)) == [after]
