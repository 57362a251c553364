"""Rules that turn with the date, at the home, at the runner and in `policy test`."""

import asyncio
from pathlib import Path

import pytest

from lidc_agent.admin.policy_test import try_request
from lidc_agent.matching.explaining import sentence
from lidc_agent.matching.vocabulary import find_mistakes
from lidc_agent.protocol.jobs import WHY, OfJob
from lidc_agent.protocol.request import Request
from simulator.host import EPOCH
from simulator.world import until
from tests.matching.scenes import Pair, job
from tests.scenes import pair

EXAMPLE = (Path(__file__).parents[2] / "policies/until-a-date.toml").read_text()
# The simulator begins at 12:00 UTC, which is 21:00 in Tokyo.
WINDOW = """[[accept.require]]
expr = 'currentTime() >= absTime("2030-01-01 21:02") && currentTime() < absTime("2030-01-01 21:04")'
private = {private}
"""


def test_the_example_starts_no_job_that_could_run_past_its_end(tmp_path):
    both = Pair(tmp_path, EXAMPLE, EXAMPLE)
    assert both.takes(job(), "2030-06-29 00:00")
    assert not both.takes(job(), "2030-06-29 00:01")
    assert both.takes(job(time=3600), "2030-06-30 23:00")
    assert sentence(both.verdict(job(time=3600), "2030-07-01")) == (
        "our [send] rule 'end of the agreement' says no: Our agreement ended on 30 June 2030 "
        "(the cluster's date is 2030-07-01 00:00 UTC)"
    )


def test_policy_check_finds_seconds_compared_with_a_date():
    def mistakes(text):
        return list(find_mistakes(text, "TARGET", {}, None, "no cluster declares"))

    assert "write currentTime()" in mistakes('CurrentTime < absTime("2030-07-01")')[0]
    assert mistakes('currentTime() < absTime("2030-07-01") && time() < int(absTime("2030-07-01"))') == []


@pytest.mark.parametrize("private", ["false", "true"])
async def test_a_rule_turns_within_a_minute_in_the_runners_zone(world, seldom_probing, private):
    a, b = await pair(world, settings={"timezone": "Asia/Tokyo"})
    await b.allow("a", WINDOW.format(private=private))
    client = a.client()
    await client.submit("work")
    await until(lambda: b.backend.launches, 200)
    assert 120 <= a.host.now() - EPOCH < 180
    await asyncio.sleep(EPOCH + 240 - a.host.now())
    late = await client.submit("work")
    await asyncio.sleep(5)
    assert ((await client.status(late)).state, len(b.backend.launches)) == ("Pending", 1)
    told = repr(await a.session().call_home(late.id, WHY, OfJob(late.id)))
    assert ("2030-01-01 21:04 +09:00" in told) == (private == "false")


async def test_policy_test_takes_a_date_or_a_time_of_the_week(world, monkeypatch):
    _, b = await pair(world, settings={"timezone": "Asia/Tokyo"})
    await b.allow("a", WINDOW.format(private="false"))
    monkeypatch.setattr("lidc_agent.admin.policy_test.make_backend", lambda folder: b.backend)
    await b.kill()
    for at, side in (
        (None, "accept"),
        ("Tue 21:03", ""),
        ("2030-01-01 21:03", ""),
        ("2030-01-08 21:03", "accept"),
    ):
        found = await try_request(b.folder, "ada@a", (), Request("work"), at, b.host)
        assert (found.verdicts[0].side or "") == side, at
