"""What the lake's tests share."""

from collections import Counter

from lidc_agent.client import datasets
from lidc_agent.net.packet import Data
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import DataName
from tests.scenes import is_call

MIB = 2**20
REF = DataName("a", "refs/ecoli")


def tree(root):
    """Without the records that are kept beside results."""
    files = (path for path in root.rglob("*") if path.is_file() and not path.match(".lidc-job-*.json"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


async def stored(machine, size, name=REF, **options):
    content, path = machine.host.secret(size), machine.root / "source"
    path.write_bytes(content)
    await datasets.put(machine.session(), path, name, **options)
    return content


async def overwritten(machine, target, name=REF):
    session = machine.session()
    return await datasets.get(
        session, name, target, policy=datasets.OtherVersions(session, name, overwrite=True)
    )


async def share(machine, *readers, name=REF, **change):
    return await machine.session().call(lake.SHARE, lake.Change(str(name), readers, **change))


def traffic(world):
    """Counts the sealed bytes that go from one machine to another from now on."""
    moved = Counter()

    def tap(sender, receiver, packet):
        if is_call(packet, "sealed", Data):
            moved[sender, receiver] += len(packet.content)
        return [packet]

    world.wires.tap = tap
    return moved


def mibs(moved):
    return {
        path: round(size / MIB) for path, size in moved.items() if round(size / MIB) and path[0] != path[1]
    }


def blobs(machine):
    return sorted(
        path.stat().st_size for path in (machine.folder.lake / "blobs").iterdir() if path.stat().st_size > 99
    )


async def run_on(home, org, reference=f"lake:{REF.short}", **options):
    """The job reads the dataset, and leaves only a few bytes."""
    client = home.client()
    job = await client.submit("read", {"data": reference}, require=f'TARGET.Org == "{org}"', **options)
    return await client.wait(job, timeout=900)


async def orgs(world, *names, **settings):
    """The first offers nothing, and the rest `work` and `read`."""
    machines = [await world.org(name, offers=name != names[0], settings=settings.get(name)) for name in names]
    for machine in machines[1:]:
        (machine.folder.apps / "read.toml").write_text(
            'name = "read"\ncommand = ["work", "{data}"]\noutputs = ["out.txt"]\nparams.data.type = "file"'
        )
    await world.connect(*machines)
    return machines
