from datetime import datetime

import pytest

from lidc_agent.cli.pause import pause


@pytest.mark.parametrize(("until", "hours"), [("06:00", 12), ("19:00", 1)])
def test_a_pause_ends_at_the_first_such_time_of_day_after_it_begins(until, hours):
    begin = f"{datetime.now().year + 1}-07-01 18:00"
    given = pause.make_context("pause", ["--until", until, "--from", begin]).params
    assert given["until"] - given["begin"] == hours * 3600
