"""The match with no agent: ada@uni-a's job at lab-b/k8s, under policies given as text."""

from datetime import UTC

from lidc_agent.classad import AbsTime
from lidc_agent.matching.ads import Description, JobAd
from lidc_agent.matching.changes import smallest_change
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.hours import read_time
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.matching.showing import terms_of
from lidc_agent.protocol.gossip import Profile, Shape
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources

KEY = "sha256:" + "0" * 64
HOME, RUNNER = Principal(Org("uni-a", KEY), "agent", "hpc"), Principal(Org("lab-b", KEY), "agent", "k8s")
NODE = Resources(64, 48 * 1024, 3, 2)


def policy_set(folder, own, **texts):
    """By file name, with _ for -. A partner's file gets its key."""
    files = {}
    for name, text in texts.items():
        name = name if name == "_all" else name.replace("_", "-")
        keyed = name in ("_all", own.name) or "key =" in text
        (folder / f"{name}.toml").write_bytes((text if keyed else f'key = "{KEY}"\n{text}').encode())
        files[name] = read_policy(folder / f"{name}.toml", own)
    return PolicySet(own, files)


def job(
    cpu=1, mem=512, gpu=0, time=None, user="ada", groups=(), require="", app="BLAST", nodes=None, **attrs
):
    request = Request(app, require=require, attrs=attrs, nodes=nodes)
    return JobAd(Principal(HOME.org, "user", user), HOME, request, Resources(cpu, mem, 2, gpu), time, groups)


class Pair:
    def __init__(self, folder, accept="[accept]", send="[send]", **attributes):
        self.accept = policy_set(folder, RUNNER.org, uni_a=accept)(HOME.org).accept
        self.send = policy_set(folder, HOME.org, lab_b=send)(RUNNER.org).guards
        self.terms = terms_of(self.accept, Profile(attributes=attributes), [Shape(NODE, 1, ())])

    def match(self, job, at="Wed 12:00"):
        return match(job, Description(RUNNER, self.terms, (), read_time(at, AbsTime(0), UTC), 7.5), self.send)

    def takes(self, job, at="Wed 12:00"):
        return not isinstance(self.match(job, at), Objection)

    def verdict(self, job, at="Wed 12:00"):
        return explain(self.match(job, at))

    def change(self, job, at="Wed 12:00"):
        return smallest_change(self.match(job, at), self.send)
