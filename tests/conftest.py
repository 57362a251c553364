import gc
import inspect
import logging
import os
import signal
import sys

import pytest
from cachetools import FIFOCache
from hypothesis import settings

from lidc_agent.overlay import liveness, prober, rtt_sampler
from lidc_agent.trust.keys import PrivateKey, PublicKey
from simulator.world import simulate
from tests.lab.clusters import Kubernetes, Slurm
from tests.lab.namespaces import Lab
from tests.processes import Sites, two_partners

# Started in the background, the tests would ignore it, and so would the commands that they interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["BLAST_USAGE_REPORT"] = "false"
# A cluster's first user is named after the account, which might otherwise be called `ada`, like the tests' other users.
os.environ["LOGNAME"] = "founder"
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_xdist_auto_num_workers():
    """One more than there are processors, as the tests on real clusters mostly wait."""
    return os.cpu_count() + 1


def pytest_collection_finish():
    """The garbage collector would otherwise walk every module and test again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def world(monkeypatch):
    """An `async def` test that takes `world` runs in the simulator, on virtual time.

    A signature that this very key has just made over these very bytes is not worked through again. Any other is.
    """
    made, sign, verify = FIFOCache(4096), PrivateKey.sign, PublicKey.verify

    def sign_and_note(key, covered):
        made[key.public.der, covered] = signature = sign(key, covered)
        return signature

    def verify_unless_noted(key, signature, covered):
        if made.get((key.der, covered)) != signature:
            verify(key, signature, covered)

    monkeypatch.setattr(PrivateKey, "sign", sign_and_note)
    monkeypatch.setattr(PublicKey, "verify", verify_unless_noted)


@pytest.fixture
def seldom_probing(monkeypatch):
    """For long stretches of virtual time in which no agent fails: probes are most of their cost."""
    for module in (liveness, prober):
        monkeypatch.setattr(module, "PROBE_EVERY_S", 15.0)
    monkeypatch.setattr(rtt_sampler, "STEP_S", 20.0)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    def scenario(world):
        return pyfuncitem.obj(**(arguments | {"world": world} if "world" in arguments else arguments))

    # pytest-timeout's own exception would end only the task that it strikes in, and the simulation would go on.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("the simulation took too long"))
    simulate(scenario, pyfuncitem.funcargs["tmp_path"] / "world")
    return True


@pytest.fixture(autouse=True)
def no_unexpected_errors(caplog, tmp_path):
    """An agent logs a bug and carries on, so without this a test would not notice one."""
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not errors, caplog.text


@pytest.fixture
def sites(tmp_path):
    with Sites(tmp_path) as sites:
        yield sites


@pytest.fixture(scope="session")
def partners(tmp_path_factory):
    """Two running orgs, shared by the tests that change neither: `a` offers nothing, `b` sh and compress."""
    yield from two_partners(tmp_path_factory.mktemp("partners"))


@pytest.fixture(scope="session")
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def in_lab(lab):
    with lab.inside():
        yield lab


@pytest.fixture(scope="session")
def running_slurm(lab):
    return Slurm(lab)


@pytest.fixture
def slurm(running_slurm, in_lab, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", running_slurm.env["SLURM_CONF"])
    yield running_slurm
    running_slurm.clear()


@pytest.fixture(scope="session")
def running_kubernetes(lab):
    return Kubernetes(lab)


@pytest.fixture
def space(running_kubernetes, in_lab):
    space = running_kubernetes.space()
    yield space
    space.clear()
