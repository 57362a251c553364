"""Set-ups and observations that many simulated tests share."""

import asyncio
import shutil

from lidc_agent.admin import backups, restore
from lidc_agent.errors import LidcError
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Data, Interest
from lidc_agent.protocol import placement
from lidc_agent.protocol.jobs import WHY, OfJob
from lidc_agent.protocol.placement import AttemptId, Grant
from lidc_agent.protocol.resources import Resources
from simulator.world import Machine

ONE_SLOT = (Resources(1, 4096),)


async def pair(world, **runner):
    """Org `a`, which offers nothing, and its partner `b`."""
    a, b = await world.org("a", offers=False), await world.org("b", **runner)
    await world.connect(a, b)
    return a, b


async def invited(world, by, kind, name):
    machine = Machine(world, name)
    await machine.join(by.invite(kind, name))
    return machine


async def settled(client, job, after_s=1):
    await asyncio.sleep(after_s)
    return await client.status(job)


def is_clear(machine):
    """It runs no job, and has no job's files."""
    return not (machine.backend.running or any(machine.folder.work.iterdir()))


async def history(machine, job):
    told = await machine.session().call_home(job.id, WHY, OfJob(job.id))
    return [note.text for note in told.history]


def texts(machine):
    return [task.values["text"][0] for _, task in machine.backend.launches]


def is_call(packet, verb, kind=Interest):
    return isinstance(packet, kind) and generic(verb)[0] in packet.name


def record(world, *verbs):
    """The Interests of these verbs that cross between machines from now on."""
    seen = []

    def tap(sender, receiver, packet):
        if sender != receiver and any(is_call(packet, verb) for verb in verbs):
            seen.append(packet)
        return [packet]

    world.wires.tap = tap
    return seen


def drop(world, verb, kind=Interest):
    world.wires.tap = lambda sender, receiver, packet: [] if is_call(packet, verb, kind) else [packet]


def pass_all(world):
    world.wires.tap = lambda sender, receiver, packet: [packet]


def hold_back_gossip(world, machine):
    def tap(sender, receiver, packet):
        news = is_call(packet, "push") or is_call(packet, "sync", Data)
        return [] if receiver == machine and news else [packet]

    world.wires.tap = tap


async def unsent_grant(a, params=None, **options):
    """The grant that `a` would send for a job, which it holds back because it may not send."""
    await a.allow("b", "")
    submitted = await a.client().submit("work", params, **options)
    job = a.agent.home.jobs.get(submitted.id)
    [size] = job.sizes
    return Grant(AttemptId(job.id, 1), bytes(16), job.proof, size.resources, size.runtime_s, job.inputs)


async def send_grant(rpc, runner, grant):
    grants = placement.Grants((rpc.sign_for(runner, placement.GRANT, grant),))
    [decision] = (await rpc.call(runner, placement.GRANT, grants)).decisions
    if decision.error:
        raise LidcError(decision.error)
    return decision


async def decline(home, runner, grant):
    decision = await send_grant(home.agent.overlay.rpc, runner.agent.overlay.me, grant)
    return decision.refusal and decision.refusal.reason


def deaths(machines):
    """Grows by a cluster whenever one of these machines takes it for dead."""
    found, known = [], set()

    def note(machine, cluster):
        if cluster.usable:
            known.discard((machine, cluster.principal))
        elif (machine, cluster.principal) not in known:
            known.add((machine, cluster.principal))
            found.append(cluster.principal)

    for machine in machines:
        machine.agent.overlay.view.cluster_changed.connect(
            lambda cluster, machine=machine: note(machine, cluster)
        )
    return found


def backed_up(machine):
    backups.back_up(machine.folder, path := machine.root.with_suffix(".tar"))
    return path


async def restored(machine, backup):
    """On an empty disk."""
    await machine.kill()
    shutil.rmtree(machine.root)
    assert restore.stage_restore(machine.folder, backup).fresh
    await machine.start()
