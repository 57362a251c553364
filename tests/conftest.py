import inspect
import logging
import os

import pytest
from hypothesis import settings

from lidc_agent.sim.world import simulate

os.environ["BLAST_USAGE_REPORT"] = "false"
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture
def world():
    """An `async def` test that takes `world` runs in the simulator, on virtual time."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    def scenario(world):
        return pyfuncitem.obj(**(arguments | {"world": world} if "world" in arguments else arguments))

    simulate(scenario, pyfuncitem.funcargs["tmp_path"] / "world")
    return True


@pytest.fixture(autouse=True)
def no_unexpected_errors(caplog, tmp_path):
    """An agent logs a bug and carries on, so without this a test would not notice one."""
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not errors, caplog.text
