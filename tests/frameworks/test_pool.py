"""Pool and Framework on real agents, with executors in the sandbox."""

import hashlib
import os
import sys
import time
from fractions import Fraction

import pytest

from lidc_agent import Framework, LidcError, Offer, Pool
from lidc_agent.apps.catalog import shipped
from tests.isolation import isolation_by
from tests.processes import eventually

pytestmark = pytest.mark.xdist_group("lenders")
[PYTHON_APP] = [path.read_text() for path in shipped() if path.stem == "python"]


@pytest.fixture
def options(lenders):
    return {"dir": lenders[0].dir, "mem": "256MiB"}


def running(site):
    return [job["id"] for job in site.json("jobs") if job["state"] == "Running"]


def update(framework, *states):
    while isinstance(event := framework.next(60), Offer) or event.state not in states:
        pass
    return event


def test_a_pool_maps_in_order_out_of_sight_of_the_agents_keys_and_leaves_nothing_running(lenders, options):
    a, b = lenders
    with Pool(2, **options) as pool:
        assert list(pool.map(lambda n: n * n, range(3000))) == [n * n for n in range(3000)]
        assert pool.submit(os.path.exists, b.dir / "keys").result() is False
        plain = {"a": (1, 2.5, None), 3: [b"x", {True}], frozenset((1, 2)): 10**30}
        assert pool.submit(lambda value: value, value=plain).result() == plain
    assert not running(a)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_results_and_exceptions_are_unpickled_only_from_a_named_org(options):
    class Custom(Exception):
        pass

    def fail():
        raise Custom("\x1b[2Jno")

    with Pool(1, **options, trust=["c"]) as pool:
        with pytest.raises(TypeError, match="name it in `trust`"):
            pool.submit(Fraction, 1, 3).result()
        with pytest.raises(RuntimeError, match=r"Custom: \\x1b\[2Jno"):
            pool.submit(fail).result()
        assert "On b/main" in pool.submit(divmod, 1, 0).exception().__notes__[0]
        assert isinstance(pool.submit(b"\xff".decode).exception(), ValueError)
    with Pool(1, **options, trust=["B"]) as pool:
        assert pool.submit(Fraction, 1, 3).result() == Fraction(1, 3)
        assert isinstance(pool.submit(fail).exception(), Custom)


def test_a_pickle_that_an_unnamed_org_sends_unasked_is_not_run(options, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    def answer_with_a_pickle():
        sys._getframe(2).f_locals["self"]._pickles = True
        return Trap()

    with Pool(1, **options) as pool, pytest.raises(LidcError, match="cannot be read"):
        pool.submit(answer_with_a_pickle).result()
    assert not (tmp_path / "sprung").exists()


def test_large_tasks_and_results_cross_whole(options):
    content = os.urandom(20_000_000)
    with Pool(1, **options) as pool:
        back = pool.submit(lambda given: given[::-1], content).result()
    assert hashlib.sha256(back[::-1]).digest() == hashlib.sha256(content).digest()


def test_a_pool_grows_with_its_queue_and_shrinks_to_nothing(lenders, options):
    with Pool(3, **options, idle="1s") as pool:
        naps = [pool.submit(time.sleep, 0.2) for _ in range(2000)]
        eventually(lambda: len(running(lenders[0])) == 3)
        for nap in naps:
            nap.cancel()
        eventually(lambda: not running(lenders[0]))
        assert pool.submit(abs, -1).result() == 1


def test_the_tasks_of_a_lost_executor_run_again_and_one_that_always_kills_it_fails_alone(lenders, options):
    a, b = lenders

    def wait_for_release():
        while not os.path.exists("release"):
            time.sleep(0.05)
        return "released"

    with Pool(1, **options) as pool:
        held = pool.submit(wait_for_release)
        eventually(held.running)
        [first] = running(a)
        a.lidc("cancel", first)
        [second] = eventually(lambda: [job for job in running(a) if job != first])
        (b.dir / f"work/{second}-1/work/release").touch()
        assert held.result() == "released"

        futures = [pool.submit(os._exit, 3) if n == 50 else pool.submit(abs, -n) for n in range(100)]
        assert "status 3" in str(futures.pop(50).exception())
        assert [future.result() for future in futures] == [n for n in range(100) if n != 50]


def test_an_executor_keeps_its_memory_between_tasks_and_outlives_a_killed_one(options):
    class Counting:
        total = 0

        def __call__(self, task):
            time.sleep(task["nap"])
            self.total += 1
            return self.total

    with Framework(Counting(), **options) as framework:
        offer, long = framework.next(60), {"nap": 1000}
        assert (offer.cluster, offer.warm) == ("b/main", False)
        framework.accept(offer, [{"nap": 0}, long, {"nap": 0}])
        assert update(framework, "finished").result == 1
        assert update(framework, "running").task is long
        framework.kill(long)
        assert update(framework, "killed", "lost", "failed", "finished").state == "killed"
        assert update(framework, "finished").result == 2
        again = framework.next(60)
        assert (again.warm, again.executor) == (True, offer.executor)


def test_a_module_that_the_cluster_lacks_is_named(options):
    with Pool(1, **options) as pool, pytest.raises(ModuleNotFoundError, match="tests"):
        pool.submit(eventually, None).result()


def test_without_the_owners_opt_in_or_with_another_python_the_error_says_so(sites):
    isolation_by("bubblewrap")
    older = "import runpy, sys; sys.version_info = (3, 9); runpy.run_path(sys.argv[1], run_name='__main__')"
    app = PYTHON_APP.replace('"-u",', f'"-c", "{older}",')
    a, b = sites.org("a", apps={}), sites.org("b", "--sandbox", apps={"python.toml": app})
    sites.connect(a, b)
    eventually(lambda: a.json("apps"))
    with Pool(dir=a.dir) as pool:
        assert "do not name it" in str(pool.submit(int).exception())
        b.lidc("allow", "a", "--apps", "python")
        told = eventually(
            lambda: "do not name it" not in (text := str(pool.submit(int).exception())) and text
        )
    assert f": it runs Python 3.9, and this program 3.{sys.version_info.minor}" in told
