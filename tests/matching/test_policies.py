import re
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.classad import parse
from lidc_agent.matching.ads import JobAd, cluster_ad
from lidc_agent.matching.match import accept_objection, send_objection
from lidc_agent.matching.policy import read_policy
from lidc_agent.protocol.gossip import Capacity, Profile, Shape
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources

EXAMPLES = Path(__file__).parents[2] / "policies"
KEY = "sha256:" + "ab" * 32
HOME, RUNNER = (Principal(Org(org, KEY), "agent", "hpc") for org in ("uni-a", "lab-b"))
NODE = Resources(64, 2048, 3, 1)


def job(cpu=1, **attrs):
    return JobAd(
        Principal(HOME.org, "user", "ada"), HOME, Request("BLAST", attrs=attrs), Resources(cpu, 512, 2), 60
    )


def cluster(hour=12, **attributes):
    profile = Profile(attributes=attributes, utc_offset_s=3600)
    return cluster_ad(RUNNER, profile, Capacity((Shape(NODE, 1, ()),)), Resources(1), 7.5, (hour - 1) * 3600)


def written(tmp_path, text):
    (tmp_path / "lab-b.toml").write_bytes(text.encode())
    return read_policy(tmp_path / "lab-b.toml")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_an_example_reads_the_same_when_saved_on_windows(tmp_path, path):
    clean, windows = read_policy(path), written(tmp_path, "\ufeff" + path.read_text().replace("\n", "\r\n"))
    assert clean.send or clean.accept
    assert (windows.send, windows.accept) == (clean.send, clean.accept)


def test_open_collaboration_is_bounded_by_its_quota():
    quota = read_policy(EXAMPLES / "open-collaboration.toml").accept.quota
    assert [quota.exceeded_by(Resources(cpu), 1) for cpu in (64, 65)] == [None, "64 CPUs"]


def test_large_jobs_start_only_at_night():
    accept = read_policy(EXAMPLES / "large-jobs-at-night.toml").accept
    assert (
        accept_objection(job(16), cluster(12), accept)
        is accept_objection(job(32), cluster(23), accept)
        is None
    )
    assert accept_objection(job(32), cluster(12), accept) == (
        "its [accept] rule 'large jobs at night' says no: "
        "Jobs over 16 CPUs start between 18:00 and 06:00 (MY.LocalHour is 12)"
    )


def test_human_data_goes_only_to_the_eu():
    send = read_policy(EXAMPLES / "data-residency.toml").send
    cases = [
        (job(), cluster()),
        (job(HumanData=True), cluster(Region="EU")),
        (job(HumanData=True), cluster()),
    ]
    assert [send_objection(one, RUNNER, ad, send) is None for one, ad in cases] == [True, True, False]


def test_leaving_an_attribute_out_does_not_evade_a_rule(tmp_path):
    accept = written(
        tmp_path, f"key = '{KEY}'\n[[accept.require]]\nwhen = 'TARGET.Project != \"ours\"'\nexpr = 'false'"
    ).accept
    assert [accept_objection(one, cluster(), accept) is None for one in (job(Project="ours"), job())] == [
        True,
        False,
    ]


def test_built_in_attributes_have_htcondors_units_and_cannot_be_claimed():
    claims = {"ORG": "x", "cluster": "x", "Owner": "x", "RttMs": 0, "Cpus": 999}
    mine = parse("{Owner, Org, Cluster, App, RequestCpus, RequestMemory, RequestDisk, RequestRuntime}")
    assert mine.evaluate(job(**claims).ad) == ("ada", "uni-a", "uni-a/hpc", "BLAST", 1, 512, 2048, 60)
    theirs = parse("{Org, Cluster, isUndefined(Owner), RttMs, Cpus, Memory, Disk, Gpus}")
    assert theirs.evaluate(cluster(**claims)) == ("lab-b", "lab-b/hpc", True, 7.5, 64, 2048, 3072, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[send]", "the key 'key' is missing"),
        ("key = 'abc'", ":1: key: not an org's key"),
        (f"key = '{KEY}'\n[Accept]", ":2: Accept: unknown key. Did you mean 'accept'?"),
        (
            f"key = '{KEY}'\n[accept]\nquota = {{ mem = '4' }}",
            ":3: accept.quota.mem: the size '4' needs a unit",
        ),
        (
            f"key = '{KEY}'\n[[send.require]]\nexpr = 'true'\n[[send.require]]\nexpr = 'a = 1'",
            ":5: send.require[1].expr",
        ),
    ],
)
def test_a_mistake_in_a_policy_is_placed(tmp_path, text, cause):
    with pytest.raises(LidcError, match=re.escape(cause)):
        written(tmp_path, text)
