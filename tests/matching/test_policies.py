import re
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.classad import parse
from lidc_agent.matching.hours import (
    cluster_time,
    minute_of_week,
    minutes_until_open,
    read_moment,
    read_windows,
)
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.policy_digest import policy_digest
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.matching.showing import announced
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.terms import Quota
from tests.matching.scenes import HOME, KEY, RUNNER, Pair, job, policy_set

EXAMPLES = Path(__file__).parents[2] / "policies"


def example(name):
    return (EXAMPLES / f"{name}.toml").read_text()


def test_a_digest_ignores_layout_and_follows_every_term(tmp_path):
    def digest(text):
        (tmp_path / "_all.toml").write_text(text)
        return policy_digest(read_policy(tmp_path / "_all.toml", HOME.org))

    assert digest("[accept]\nquota.cpu = 4") == digest("# Ours.\n[accept.quota]\ncpu = 4\n")
    terms = ("", "quota.cpu = 4", "user_quota.cpu = 4", "show.Cpus = 4", 'require = [{ expr = "Cpus < 4" }]')
    assert len({digest(f"[accept]\n{term}") for term in terms}) == len(terms)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_an_example_reads_the_same_when_saved_on_windows(tmp_path, path):
    (tmp_path / path.name).write_bytes(("\ufeff" + path.read_text().replace("\n", "\r\n")).encode())
    clean = read_policy(path, HOME.org)
    assert clean.send or clean.accept
    assert read_policy(tmp_path / path.name, HOME.org) == clean


def test_open_collaboration_bounds_each_user(tmp_path):
    pair = Pair(tmp_path, example("open-collaboration"))
    assert pair.takes(job(32))
    assert pair.verdict(job(33)).text == "the job alone is over a user's quota of 32 CPUs"


def test_nights_and_weekends(tmp_path):
    pair, large = Pair(tmp_path, example("nights-and-weekends")), job(8, groups=("Genomics",))
    moments = ("Wed 17:59", "Wed 18:00", "Thu 05:59", "Thu 06:00", "Sun 12:00", "Mon 03:00")
    assert [pair.takes(large, at) for at in moments] == [False, True, True, False, True, False]
    assert pair.takes(job(4, groups=("genomics",)))
    assert (
        "are for the group genomics, and not for ada@uni-a" in pair.verdict(job(OwnerGroups="genomics")).text
    )


def test_gpu_owner_first(tmp_path):
    pair = Pair(tmp_path, example("gpu-owner-first"))
    jobs = job(time=10**6), job(gpu=1), job(gpu=1, time=7201), job(gpu=2)
    assert [pair.takes(one) for one in jobs] == [True, True, False, False]
    assert [pair.match(one).max_runtime_s for one in jobs[:2]] == [None, 7200]


@pytest.mark.parametrize("attributes", [{"Region": "EU"}, {"Region": "US"}, {}])
def test_human_data_goes_only_to_the_eu(tmp_path, attributes):
    pair, in_eu = Pair(tmp_path, send=example("data-residency"), **attributes), attributes == {"Region": "EU"}
    jobs = job(), job(HumanData=True, Region="EU"), job(groups=("clinical",))
    assert [pair.takes(one) for one in jobs] == [True, in_eu, in_eu]


def test_leaving_an_attribute_out_does_not_evade_a_rule(tmp_path):
    pair = Pair(tmp_path, "[[accept.require]]\nwhen = 'TARGET.Project != \"ours\"'\nexpr = 'false'")
    assert [pair.takes(one) for one in (job(Project="ours"), job())] == [True, False]


def test_built_in_attributes_have_htcondors_units_and_cannot_be_claimed(tmp_path):
    claims = {"ORG": "x", "cluster": "x", "Owner": "x", "RttMs": 0, "Cpus": 999, "ownergroups": "x"}
    mine = parse(
        "{Owner, OwnerGroups, Org, Cluster, App, RequestCpus, RequestMemory, RequestDisk, RequestRuntime}"
    )
    assert mine.evaluate(job(time=60, **claims).ad) == (
        "ada",
        (),
        "uni-a",
        "uni-a/hpc",
        "BLAST",
        1,
        512,
        2048,
        60,
    )
    theirs = parse(
        "{Org, Cluster, isUndefined(Owner), RttMs, Cpus, Memory, Disk, Gpus, LocalWeekday, LocalHour}"
    )
    ad = Pair(tmp_path, **claims).match(job()).ad
    assert theirs.evaluate(ad) == ("lab-b", "lab-b/k8s", True, 7.5, 64, 49152, 3072, 2, 3, 12)


def test_a_user_passes_by_name_or_by_group_on_either_side(tmp_path):
    people = "users = ['Ada', 'bo@uni-a']\ngroups = ['lab']"
    for pair in (Pair(tmp_path, f"[accept]\n{people}"), Pair(tmp_path, send=f"[send]\n{people}")):
        jobs = job(), job(user="bo"), job(user="cy", groups=("lab",)), job(user="cy")
        assert [pair.takes(one) for one in jobs] == [True, True, True, False]


def test_a_private_rule_is_not_announced_and_its_refusal_shows_only_its_message(tmp_path):
    rule = "name = 'grudge'\nexpr = 'TARGET.Owner != \"ada\"'\nmessage = 'Write to us'\nprivate = true"
    pair = Pair(tmp_path, f"[[accept.require]]\n{rule}")
    told = repr(announced(pair.terms)) + repr(pair.verdict(job()))
    assert ("Write to us" in told, "grudge" in told, "Owner" in told) == (True, False, False)
    assert announced(pair.terms).has_private


def test_the_file_for_all_orgs_adds_rules_and_defaults_but_opens_nothing(tmp_path):
    common = "[accept]\napps = ['a']\nquota = { cpu = 8, gpu = 1 }\nshow = { Gpus = 0 }\nrequire = [{ expr = '1' }]"
    theirs = "[accept]\nquota = { cpu = 16 }\nshow = { Licence = true }\nrequire = [{ expr = '2' }]"
    found = policy_set(tmp_path, RUNNER.org, _all=common + "\n[send]", uni_a=theirs)
    accept = found(HOME.org).accept
    assert (accept.quota, accept.gate.apps, [r.expr for r in accept.gate.rules]) == (
        Quota(16, gpu=1),
        ("a",),
        ["1", "2"],
    )
    assert [(show.gpu, show.attributes) for show in accept.show] == [(0, {"Licence": True})]
    assert (found(HOME.org).send, found(Org("other", KEY)).accept) == ((), None)
    assert found(RUNNER.org).accept.quota.cpu == 8
    exempt = policy_set(tmp_path, RUNNER.org, _all=common, lab_b="[accept]\ninherit = false")(RUNNER.org)
    assert (exempt.accept.quota, len(exempt.send)) == (Quota(), 1)


def test_a_broken_file_for_all_orgs_closes_everything(tmp_path):
    (tmp_path / "uni-a.toml").write_text(f'key = "{KEY}"\n[send]\n[accept]')
    found = PolicySet(RUNNER.org, {"_all": None, "uni-a": read_policy(tmp_path / "uni-a.toml", RUNNER.org)})
    assert [(found(org).send, found(org).accept) for org in (HOME.org, RUNNER.org)] == [((), None)] * 2


@pytest.mark.parametrize(
    "text", ["mon-fri 18:00-06:00", "Monday \u2013 Friday 18-6", " MON,tue, Wed-Fri  18:00 - 6:00"]
)
def test_hours_as_people_type_them(text):
    assert read_windows([text]) == read_windows(["Mon-Fri 18:00-06:00"])


def test_a_window_passes_the_end_of_the_week():
    windows = read_windows(["Sun 22:00-02:00"])
    assert [
        minutes_until_open(windows, read_moment(at)) for at in ("Sun 21:00", "Mon 01:59", "Mon 02:00")
    ] == [60, 0, 9840]
    assert minute_of_week(cluster_time(1_893_499_200, 3600)) == read_moment("Tue 13:00")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[send]\n# key =", "the key 'key' is missing"),
        ("key = 'abc'", ":1: key: not an org's key"),
        ("[accept.slurm]\npartition = ''", ":3: accept.slurm.partition: "),
        ("[Accept]", ":2: Accept: unknown key. Did you mean 'accept'?"),
        ("[accept]\nquota = { mem = 4 }", ":3: accept.quota.mem: the size '4' needs a unit"),
        ("[accept]\nquota = { per = '7d' }", "period of `cpu_hours`"),
        ("[[send.require]]\nexpr = 'true'\n[[send.require]]\nexpr = 'a = 1'", ":5: send.require[1].expr"),
        ("[[send.require]]\nname = 'x'", ":2: send.require[0]: a rule has either"),
        ("[[accept.require]]\nhours = 'Mo-Fr'", ":3: accept.require[0].hours: 'mo' is not a day"),
        ("[[accept.require]]\nhours = '6pm-6am'", "is not a time window"),
        ("[accept]\nshow = { Org = 'x' }", ":3: accept.show.Org: the attribute Org is built in"),
        (
            "[accept]\nshow = [{}, { mem = '4G' }]",
            "accept.show[1].mem: `show` takes attributes' names; write Memory",
        ),
        ("[accept]\nusers = ['ada@elsewhere']", "here they are all of uni-a"),
        ("[accept]\nshare = 0", ":3: accept.share"),
        ("[groups]\nlab = ['ada']", "belong in lab-b.toml"),
    ],
)
def test_a_mistake_in_a_policy_is_placed(tmp_path, text, cause):
    with pytest.raises(LidcError, match=re.escape(cause)):
        policy_set(tmp_path, RUNNER.org, uni_a=text)
