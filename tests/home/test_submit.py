"""Submissions that share a call."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.client.jobs import queries, submission
from lidc_agent.home import submit
from lidc_agent.home.scheduler import decide
from lidc_agent.net.packet import parse_interest
from lidc_agent.protocol.calls import Envelope
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.jobs import SUBMIT_MANY, SealedSubmissions
from lidc_agent.protocol.request import Request, Submission, request_name
from lidc_agent.rpc.proofs import seal_request
from tests.client.test_batches import begun
from tests.scenes import invited, pair, texts


def work(text, **fields):
    return Request("work", params={"text": (text,)}, **fields)


async def send_all(session, requests):
    return await asyncio.gather(*(submission.send(session, one) for one in requests), return_exceptions=True)


async def test_concurrent_submissions_are_one_commit_and_each_gets_its_own_answer(world):
    a, b = await pair(world)
    session, statements, long = a.session(), [], "x" * 4000
    a.agent.home.jobs._database._connection.set_trace_callback(statements.append)
    large = Request("work", params={"text": (long,)}, attrs=dict.fromkeys(("p", "q", "r"), long))
    first, wrong, *others = await send_all(session, [work("one"), Request("wrok"), work("two"), large])
    kinds = "".join(s[0] for s in statements if s.startswith(("INSERT INTO jobs", "COMMIT")))
    assert "III" in kinds
    assert "no cluster offers the app 'wrok'" in str(wrong)
    for job in (first, *others):
        assert (await a.client().wait(job.id)).state == "Completed"
    assert sorted(texts(b)) == ["one", "two", long]


async def test_a_repeated_request_is_one_job_within_a_call_and_across_calls(world):
    a, _ = await pair(world)
    session = a.session()
    ids = set()
    for _ in range(2):
        twice = (submission.send(session, work("same"), request_id=b"1") for _ in range(2))
        ids |= {job.id for job in await asyncio.gather(*twice)}
    assert [job.id for job in await queries.all_jobs(session)] == list(ids)


async def test_a_request_of_a_batch_that_is_sent_again_by_itself_is_told_nothing(world):
    a, _ = await pair(world)
    session = a.session()
    job, _ = await send_all(session, [work("secret"), work("other")])
    proof = a.agent.home.jobs[job.id].proof
    answer = await session.express(parse_interest(proof.interest))
    assert "sealed for someone else" in decode(answer.content, Envelope).error
    assert (b"secret" in proof.interest, job.id.encode() in answer.content) == (False, False)


async def test_a_batch_holds_only_its_callers_requests(world):
    a, _ = await pair(world)
    session, other = a.session(), (await invited(world, a, "user", "bo")).session()
    home, epoch = await session.home()
    body = Submission(b"1", home=home.principal.uid, epoch=epoch)
    requests = tuple(
        seal_request(request_name(Request("work")), body, s.me, s.host) for s in (other, session)
    )
    foreign, own = (await session.call(SUBMIT_MANY, SealedSubmissions(requests))).answers
    assert (foreign.job, foreign.code, own.job.state) == (None, "refused", "Pending")


@pytest.mark.parametrize(("module", "limit"), [(submit, "MAX_UNFINISHED"), (decide, "MAX_QUEUES")])
async def test_one_call_cannot_pass_a_limit(world, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    a, _ = await pair(world)
    await a.allow("b", "")
    answers = await send_all(a.session(), [work("x", cpu=cpu) for cpu in range(1, 6)])
    assert [isinstance(answer, LidcError) for answer in answers] == [False] * 3 + [True] * 2


async def test_the_first_refusal_stops_the_later_samples_of_its_call(world, monkeypatch, tmp_path):
    monkeypatch.setattr(decide, "MAX_QUEUES", 1)
    a, _ = await pair(world)
    await a.allow("b", "")
    (tmp_path / "sheet.csv").write_text("sample,text,cpu\none,1,1\ntwo,2,2\nthree,3,1\n")
    run = await begun(a, tmp_path / "sheet.csv")
    await run.submit()
    assert (list(run.jobs), str(run.error).startswith("sample two: jobs of 1 different")) == (["one"], True)
