"""Many agents at once, as after a power cut: their folders are filled directly, and then all are started.

A thousand joins, one after another, would take hours to simulate. Each folder gets the records that those joins
would have left, with positions from the same survey that agents run.
"""

from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from lidc_agent.admin import init, partners
from lidc_agent.apps.definition import read_app
from lidc_agent.folder.profile import base_profile, completed
from lidc_agent.grouping.hierarchy import WITHIN_MS
from lidc_agent.grouping.methods import surveyed
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.records import Record, announce, introduce
from lidc_agent.protocol.gossip import Position
from lidc_agent.protocol.identity import Principal, Role
from simulator.backend import APP
from simulator.disk import SimStorage
from simulator.world import Machine, World


def name_of(number: int) -> str:
    return f"m{number}"


async def crowd(
    world: World, count: int, orgs: int, apps_of: Callable[[int], list[str]] = lambda number: ["work"]
) -> list[Machine]:
    """Machine n is of org n modulo `orgs`. All orgs are partners. Set `world.wires.rtt_ms` first."""
    machines = [Machine(world, name_of(number)) for number in range(count)]
    for number, machine in enumerate(machines):
        machine.disk = SimStorage(compact=True)
        if number < orgs:
            machine.folder.keystore.found_org(f"org{number}", machine.name, "ada", machine.host)
        else:
            _certify(machine, machines[number % orgs])
        init.write_cluster_settings(machine.folder, f'listen = "{machine.address}"')
        for app in apps_of(number):
            (machine.folder.apps / f"{app}.toml").write_text(APP.replace('name = "work"', f'name = "{app}"'))
    keys = [machine.folder.keystore.credential("agent") for machine in machines]
    now, founders = machines[0].host.now(), [key.principal for key in keys[:orgs]]
    returns = [introduce(key, founders[0].org, now, in_return=True) for key in keys[1:orgs]]
    wires = [*(introduce(keys[0], other.org, now) for other in founders[1:]), *returns]
    places = surveyed(
        [key.principal.uid for key in keys],
        lambda a, b: round(world.wires.rtt_ms(name_of(a), name_of(b)), 1),
        WITHIN_MS,
    ).places
    for machine, key in zip(machines, keys, strict=True):
        folder, place = machine.folder, places[tag(key.principal)]
        profile = replace(
            completed(base_profile(folder), machine.backend, None, machine.host),
            apps=tuple(read_app(path).offer for path in sorted(folder.apps.iterdir())),
            issuer=folder.keystore.identity("issuer").key.fingerprint
            if folder.keystore.has("issuer")
            else None,
        )
        wires += [
            announce(key, profile, (1, 1)),
            announce(key, Position(dict(place.landmarks), dict(place.others), {}, int(now)), (1, 2)),
        ]
    names = {wire: Record(wire).key.hex() for wire in wires}
    for number, machine in enumerate(machines):
        allow_all(machine, founders)
        with closing(machine.folder.database()) as database, database.transaction():
            database.set_counter("boot", 1)
            # An org's own introduction of the first org is what makes the others' count there.
            for wire in dict.fromkeys([*returns[number % orgs - 1 : number % orgs], *wires]):
                database.execute("INSERT INTO records VALUES (?, ?)", names[wire], wire)
    for machine in machines:
        await machine.start()
    return machines


def allow_all(machine: Machine, founders: list[Principal]) -> None:
    folder = machine.folder
    for org in {founder.org for founder in founders} - {folder.keystore.identity("agent").principal.org}:
        partners.policy_path(folder, org.name).write_text(f'key = "{org.key}"\n[send]\n[accept]')


def _certify(machine: Machine, founder: Machine) -> None:
    keystore, host = machine.folder.keystore, machine.host
    holders: tuple[tuple[Role, str], ...] = (("agent", machine.name), ("user", "ada"))
    for role, name in holders:
        key = keystore.ensure_key(role, host).public
        keystore.save_chain(role, founder.folder.keystore.certify(role, name, key, host.now()))
