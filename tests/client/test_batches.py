import asyncio
import os

import pytest

from lidc_agent import LidcError
from lidc_agent.client.batches.plan import plan
from lidc_agent.client.batches.run import BatchRun
from lidc_agent.client.jobs import queries
from lidc_agent.home.batches import reruns
from lidc_agent.lake import files
from lidc_agent.protocol import lake
from lidc_agent.protocol.request import Request
from simulator.backend import APP
from simulator.world import until
from tests.lake.scenes import MIB, tree, write
from tests.scenes import ONE_SLOT, invited, pair, texts


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "samples.csv"


async def begun(machine, sheet, request=None):
    session = machine.session()
    return await BatchRun.begin(session, await plan(session, request or Request("work"), [str(sheet)]))


async def completed(machine, sheet, request=None):
    run = await begun(machine, sheet, request)
    await run.complete(sheet.parent / "out", lambda: None)
    return await machine.client().status(run.tracker.batch)


async def test_each_row_is_a_job_with_its_own_size_and_folder(world, sheet, tmp_path):
    a, b = await pair(world)
    write(tmp_path, {"reads/1.fa": b"one", "reads/2.fa": b"two"})
    sheet.write_text("sample,input,text,cpu\nrice,reads/1.fa,,\nkidney é,reads/2.fa,own ,3\n")
    batch = await completed(a, sheet, Request("work", params={"TEXT": ("all",)}, cpu=2))
    assert (batch.state, batch.reason) == ("Completed", "2 samples: 2 completed")
    assert tree(tmp_path / "out") == {"rice/out.txt": b"allone", "kidney é/out.txt": b"owntwo"}
    assert {task.values["text"][0]: task.resources.cpu for _, task in b.backend.launches} == {
        "all": 2,
        "own": 3,
    }


async def test_bad_rows_are_named_before_anything_is_sent(world, sheet, tmp_path):
    a, _ = await pair(world)
    write(tmp_path, {"1.fa": b"one"})
    for rows, lines in (
        (
            "b,2.fa,1,\nc,1.fa,soon,\nd,1.fa,1,4\n",
            ["line 3 (b): parameter 'input': there is no file", "line 4 (c)", "line 5 (d): mem"],
        ),
        ("b,lake:a/none,1,\n", ["line 3 (b): a/none is not in the lake"]),
    ):
        sheet.write_text(f"sample,input,seconds,mem\na,1.fa,1,\n{rows}")
        with pytest.raises(LidcError) as refused:
            await begun(a, sheet)
        assert all(part in line for part, line in zip(lines, refused.value.lines, strict=True))
    assert (await queries.all_jobs(a.session()), tree(a.folder.lake / "blobs")) == ([], {})


async def test_a_rerun_does_only_what_failed_changed_or_is_new_and_fetches_what_is_missing(
    world, sheet, tmp_path
):
    a, b = await pair(world)
    write(tmp_path, {"in": b"old"})
    sheet.write_text("sample,text,exit,input,mem\nsame,1,0,,\nfails,2,1,,\nedited,3,0,in,\ndropped,4,0,,\n")
    first = await completed(a, sheet)
    assert (first.state, first.reason) == ("Failed", "4 samples: 3 completed, 1 failed")
    write(tmp_path, {"in": b"new"})
    (tmp_path / "out/same/out.txt").unlink()
    sheet.write_text("sample,text,exit,input,mem\nsame,1,0,,2GiB\nfails,2,0,,\nedited,3,0,in,\nadded,5,0,,\n")
    second = await completed(a, sheet)
    assert (second.reason, sorted(texts(b)[4:])) == ("4 samples: 4 completed", ["2", "3", "5"])
    assert await a.client().status(first.id) == first
    assert b" ".join(sorted(tree(tmp_path / "out").values())) == b"1 2 3new 4 5"
    await completed(a, sheet, Request("work", no_cache=True))
    assert len(texts(b)) == 11


async def test_the_first_jobs_start_while_later_rows_still_upload(world, sheet, tmp_path):
    a, b = await pair(world)
    bob = await invited(world, a, "user", "bob")
    write(tmp_path, {f"{n}.fa": a.host.secret(MIB // 4) for n in range(16)})
    sheet.write_text("input\n" + "".join(f"{n}.fa\n" for n in range(16)))
    world.wires.bytes_per_s = lambda sender, receiver: 200_000 if sender == "bob" else 1e9
    submitting = asyncio.create_task((run := await begun(bob, sheet)).submit())
    await until(lambda: b.backend.launches)
    assert len(run.jobs) <= 4
    await submitting


async def test_a_laptop_submits_and_leaves_and_a_merge_waits_for_the_whole_batch(world, sheet, tmp_path):
    a, b = await pair(world, nodes=ONE_SLOT)
    (b.folder.apps / "merge.toml").write_text(
        APP.replace('"work"\n', '"merge"\n').replace('"files"', '"dir"')
    )
    await until(lambda: a.agent.overlay.view.offering("merge"))
    bob = await invited(world, a, "user", "bob")
    sheet.write_text("sample,text,seconds\ns1,x,20\ns2,y,20\ns3,z,20\n")
    await (run := await begun(bob, sheet)).submit()
    merge = await bob.client().submit("merge", {"input": f"job:{run.tracker.batch}"})
    world.wires.dark.add("bob")
    await asyncio.sleep(100)
    world.wires.dark.clear()
    assert (await bob.client().fetch(merge, tmp_path / "merged"))[0].read_text() == "xyz"
    await bob.client().fetch(run.tracker.batch, tmp_path / "out")
    assert tree(tmp_path / "out") == {"s1/out.txt": b"x", "s2/out.txt": b"y", "s3/out.txt": b"z"}
    with pytest.raises(LidcError, match="has no job"):
        await a.client().status(run.tracker.batch)


async def test_one_id_cancels_them_all_and_a_rerun_takes_them_up_again(world, sheet):
    a, b = await pair(world, nodes=ONE_SLOT)
    sheet.write_text("sample,seconds\ns1,1\ns2,50\ns3,50\ns4,50\n")
    await (run := await begun(a, sheet)).submit()
    assert (await a.client().status(run.tracker.batch)).state in ("Pending", "Running")
    await until(lambda: len(b.backend.launches) == 2)
    await asyncio.sleep(1)
    batch = await a.client().cancel(run.tracker.batch)
    await asyncio.sleep(10)
    assert (batch.state, batch.reason) == ("Cancelled", "4 samples: 1 completed, 3 cancelled")
    assert (b.backend.running, len(b.backend.launches)) == ([], 2)
    assert ((await completed(a, sheet)).state, len(b.backend.launches)) == ("Completed", 5)


async def test_a_corrected_size_gets_a_new_job_and_the_waiting_one_is_left_to_its_owner(world, sheet):
    a, b = await pair(world)
    sheet.write_text("sample,text,cpu\ns1,x,400\ns2,y,1\n")
    await (first := await begun(a, sheet)).submit()
    sheet.write_text("sample,text,cpu\ns1,x,4\ns2,y,1\n")
    assert (await begun(a, sheet)).unneeded == {first.tracker.batch: 1}
    assert ((await completed(a, sheet)).state, len(b.backend.launches)) == ("Completed", 2)
    assert await states(a) == ["Completed", "Completed", "Pending"]


async def states(machine):
    return sorted(job.state for job in await queries.all_jobs(machine.session()))


async def fetched(machine, batch, out):
    await machine.client().wait(batch, timeout=600)
    await machine.client().fetch(batch, out)
    return tree(out)


@pytest.mark.parametrize("second_plate", ["A1,3.fa\nA2,4.fa\n", "B1,3.fa\nB2,4.fa\n"])
async def test_the_next_plate_in_the_same_sheet_leaves_the_first_alone(world, sheet, tmp_path, second_plate):
    a, _ = await pair(world, nodes=ONE_SLOT)
    write(tmp_path, {f"{n}.fa": b"%d" % n for n in range(1, 5)})
    slow, ids = Request("work", params={"seconds": ("30",)}), []
    for rows in ("A1,1.fa\nA2,2.fa\n", second_plate):
        sheet.write_text(f"sample,input\n{rows}")
        await (run := await begun(a, sheet, slow)).submit()
        ids.append(run.tracker.batch)
    assert sorted((await fetched(a, ids[1], tmp_path / "second")).values()) == [b"3", b"4"]
    assert await fetched(a, ids[0], tmp_path / "first") == {"A1/out.txt": b"1", "A2/out.txt": b"2"}
    assert await states(a) == ["Completed"] * 4


async def test_an_id_keeps_its_results_when_a_file_changes_or_all_is_run_afresh(world, sheet, tmp_path):
    a, b = await pair(world)
    sheet.write_text("sample,input\ns1,in\n")
    write(tmp_path, {"in": b"old"})
    first = await completed(a, sheet)
    write(tmp_path, {"in": b"new"})
    second, afresh = await completed(a, sheet), await completed(a, sheet, Request("work", no_cache=True))
    assert len({first.id, second.id, afresh.id}) == len(b.backend.launches) == 3
    assert await fetched(a, first.id, tmp_path / "first") == {"s1/out.txt": b"old"}
    write(tmp_path, {"in": b"old"})
    assert ((await completed(a, sheet)).id, len(b.backend.launches)) == (first.id, 3)


async def test_the_same_rows_are_the_same_batch_in_any_order_and_after_a_touch(world, sheet, tmp_path):
    a, b = await pair(world)
    write(tmp_path, {"in": b"x"})
    sheet.write_text("sample,input,exit\ns1,in,0\ns2,in,1\n")
    first = await completed(a, sheet)
    os.utime(tmp_path / "in", (1e9, 1e9))
    sheet.write_text("sample,input,exit,mem\ns2,in,1,2GiB\ns1,in,0,\n")
    assert ((await completed(a, sheet)).id, len(b.backend.launches)) == (first.id, 3)


async def test_the_same_command_twice_at_once_runs_each_sample_once(world, sheet):
    a, _ = await pair(world)
    sheet.write_text("sample,seconds\ns1,5\ns2,5\ns3,5\n")
    one, other = await asyncio.gather(completed(a, sheet), completed(a, sheet))
    assert (one.id, one.state, await states(a)) == (other.id, "Completed", ["Completed"] * 3)


async def test_cancelling_the_earlier_batch_spares_the_jobs_that_the_corrected_one_shares(world, sheet):
    a, b = await pair(world)
    runs = []
    for text in ("wrong", "right"):
        sheet.write_text(f"sample,seconds,text\nsame,50,same\nedited,50,{text}\n")
        runs.append(await begun(a, sheet))
        await runs[-1].submit()
    first, second = (run.tracker.batch for run in runs)
    assert (await a.client().cancel(first)).reason == "2 samples: 1 cancelled, 1 left to a later batch"
    assert (await a.client().wait(second)).state == "Completed"
    sheet.write_text("sample,seconds,text\nsame,50,same\nedited,50,wrong\n")
    again = await completed(a, sheet)
    assert (again.id, again.state, texts(b).count("same")) == (first, "Completed", 1)


async def test_cancelling_the_latest_batch_ends_the_jobs_that_it_shares(world, sheet):
    a, _ = await pair(world)
    for rows in ("s1,50\n", "s1,50\ns2,50\n"):
        sheet.write_text(f"sample,seconds\n{rows}")
        await (run := await begun(a, sheet)).submit()
    await a.client().cancel(run.tracker.batch)
    assert await states(a) == ["Cancelled"] * 2


async def test_a_large_batch_is_reused_a_part_at_a_time(world, sheet, monkeypatch):
    monkeypatch.setattr(reruns, "REUSED_AT_ONCE", 2)
    a, b = await pair(world)
    for count in (5, 6):
        sheet.write_text("sample,text\n" + "".join(f"s{n},{n}\n" for n in range(count)))
        assert ((await completed(a, sheet)).state, len(b.backend.launches)) == ("Completed", count)


async def test_after_an_apps_command_is_edited_no_result_of_the_old_one_is_reused(world, sheet):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text('version = "1"\n' + APP)
    await asyncio.sleep(3)
    sheet.write_text("sample,text\ns1,x\n")
    first = await completed(a, sheet)
    (b.folder.apps / "work.toml").write_text('version = "1"\n' + APP.replace('["work",', '["work", "-v",'))
    await asyncio.sleep(3)
    second = await completed(a, sheet)
    assert first.id != second.id
    assert ["-v" in task.app.command for _, task in b.backend.launches] == [False, True]


async def test_a_missing_file_on_the_command_line_is_refused_though_no_row_uses_it(world, sheet, tmp_path):
    a, _ = await pair(world)
    write(tmp_path, {"in": b"x"})
    sheet.write_text("sample,input\ns1,in\n")
    for value, told in (
        ("typo.fa", "there is no file 'typo.fa'"),
        ("lake:a/typo", "a/typo is not in the lake"),
    ):
        with pytest.raises(LidcError, match=told):
            await begun(a, sheet, Request("work", params={"input": (value,)}))


async def test_all_samples_run_on_one_version_also_in_a_rerun(world, sheet):
    a, b, c = (
        await world.org("a", offers=False),
        await world.org("b", False, ONE_SLOT),
        await world.org("c", False),
    )
    (b.folder.apps / "work.toml").write_text('version = "2"\n' + APP)
    (c.folder.apps / "work.toml").write_text('version = "1"\n' + APP)
    await world.connect(a, b, c)
    sheet.write_text("sample,seconds\ns1,9\ns2,9\ns3,9\n")
    assert (await completed(a, sheet)).app == "work@2"
    (c.folder.apps / "work.toml").write_text('version = "2.1"\n' + APP)
    await asyncio.sleep(3)
    sheet.write_text("sample,seconds\ns1,9\ns4,9\ns5,9\n")
    await completed(a, sheet)
    assert (len(b.backend.launches), c.backend.launches) == (5, [])
    (b.folder.apps / "work.toml").unlink()
    await asyncio.sleep(3)
    assert ((await completed(a, sheet)).app, len(c.backend.launches)) == ("work@2.1", 3)


async def merging(world, **home):
    a, b = await world.org("a", offers=False, settings=home), await world.org("b", offers=False)
    (b.folder.apps / "work.toml").write_text("cache = true\n" + APP)
    (b.folder.apps / "merge.toml").write_text(
        APP.replace('"work"\n', '"merge"\n').replace('"files"', '"dir"')
    )
    await world.connect(a, b)
    return a, b


async def merged(machine, job, out):
    job = await machine.client().wait(job, timeout=300)
    assert job.state == "Completed", job.reason
    return (await machine.client().fetch(job, out))[0].read_text()


async def test_a_batch_that_another_users_results_answered_can_be_merged(world, sheet, tmp_path):
    a, _ = await merging(world, lake={"share_results": True})
    bob = await invited(world, a, "user", "bob")
    sheet.write_text("sample,text\ns1,x\ns2,y\n")
    await completed(a, sheet)
    merge = await bob.client().submit("merge", {"input": f"job:{(await completed(bob, sheet)).id}"})
    assert await merged(bob, merge, tmp_path / "merged") == "xy"


async def test_taking_a_batchs_outputs_reads_none_of_them_and_one_sample_needs_no_other(
    world, sheet, tmp_path, monkeypatch
):
    a, b = await merging(world)
    sheet.write_text("sample,text\ns1,x\ns2,y\n")
    batch = await completed(a, sheet)
    await b.kill()
    with monkeypatch.context() as patch:
        patch.setattr(files, "good_chunks", None)
        merge = await a.client().submit("merge", {"input": f"job:{batch.id}"})
    _, [first, _] = await queries.batch(a.session(), batch.id)
    await a.session().call(lake.REMOVE, lake.Named(first.job.result))
    one = await a.client().submit("work", {"input": f"job:{batch.id}/s2/out.txt"})
    with pytest.raises(LidcError, match="has no sample 's3'"):
        await a.client().submit("work", {"input": f"job:{batch.id}/s3/out.txt"})
    await b.start()
    assert [await merged(a, job, tmp_path / job.id) for job in (merge, one)] == ["xy", "y"]


async def test_a_merge_gets_the_rows_of_the_batch_that_it_names_whatever_the_sheet_becomes(
    world, sheet, tmp_path
):
    a, _ = await merging(world)
    sheet.write_text("sample,text,seconds\ns1,x,20\ns2,y,20\n")
    await (run := await begun(a, sheet)).submit()
    first = await a.client().submit("merge", {"input": f"job:{run.tracker.batch}"})
    sheet.write_text("sample,text,seconds\ns1,x,20\n")
    second = await a.client().submit("merge", {"input": f"job:{(await begun(a, sheet)).tracker.batch}"})
    assert [await merged(a, job, tmp_path / job.id) for job in (first, second)] == ["xy", "x"]


async def test_a_rerun_does_the_samples_whose_input_another_batch_has_made_anew(world, sheet, tmp_path):
    a, b = await pair(world)
    (second := tmp_path / "next" / "samples.csv").parent.mkdir()
    for text in "yz":
        sheet.write_text(f"sample,text\ns1,x\ns2,{text}\n")
        first = await completed(a, sheet)
        second.write_text("sample,input\n" + "".join(f"s{n},job:{first.id}/s{n}/out.txt\n" for n in "12"))
        await completed(a, second)
    assert (tree(second.parent / "out"), len(b.backend.launches)) == (
        {"s1/out.txt": b"x", "s2/out.txt": b"z"},
        6,
    )


async def test_early_samples_do_not_expire_while_a_merge_waits_for_the_last(world, sheet, tmp_path):
    a, _ = await merging(world, lake={"keep_results": "1m"})
    sheet.write_text("sample,text,seconds\ns1,x,1\ns2,y,200\n")
    await (run := await begun(a, sheet)).submit()
    merge = await a.client().submit("merge", {"input": f"job:{run.tracker.batch}"})
    assert await merged(a, merge, tmp_path / "merged") == "xy"


async def test_it_is_the_same_batch_when_a_file_comes_to_have_the_name_of_a_value(world, sheet, monkeypatch):
    a, b = await pair(world)
    monkeypatch.chdir(sheet.parent)
    sheet.write_text("sample,seconds\ns1,1\n")
    first, second = [await completed(a, sheet, Request("work", params={"text": ("out",)})) for _ in "12"]
    assert (first.id, len(b.backend.launches)) == (second.id, 1)
