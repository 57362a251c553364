from random import Random

import pytest

from lidc_agent.client.retry import retry_unreachable
from lidc_agent.errors import LidcError, Unreachable


def failing(*errors):
    left = list(errors)

    async def ask():
        if left:
            raise left.pop(0)
        return "answer"

    return ask


@pytest.mark.parametrize("failures", [0, 1, 3])
async def test_it_asks_until_there_is_an_answer_and_reports_each_failure_once(world, failures):
    errors = [Unreachable(str(number)) for number in range(failures)]
    seen = []

    def should_retry(error):
        seen.append(error)
        return True

    assert await retry_unreachable(failing(*errors), should_retry, 1, Random(0)) == "answer"
    assert seen == errors


@pytest.mark.parametrize("last", ["0", "2"])
async def test_giving_up_raises_the_last_error(world, last):
    ask = failing(*map(Unreachable, "0123"))
    with pytest.raises(Unreachable, match=last):
        await retry_unreachable(ask, lambda error: str(error) != last, 1, Random(0))


async def test_a_refusal_is_not_retried(world):
    with pytest.raises(LidcError, match="refused"):
        await retry_unreachable(
            failing(Unreachable("down"), LidcError("refused")), lambda _: True, 1, Random(0)
        )
