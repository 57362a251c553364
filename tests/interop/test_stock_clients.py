"""The programs in docs/examples/ndn, which know only docs/protocol.md and their libraries, against real agents."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import SHELL_APP, Sites, eventually
from tests.requirements import missing, need_program

pytestmark = pytest.mark.xdist_group("stock_clients")

EXAMPLES = Path(__file__).parents[2] / "docs/examples/ndn"
FILE, CONTENT = "/ndn/k8s/data/a/refs/noise.bin", random.Random(0).randbytes(150_000)
# The consumer has a forwarder and a connection of its own, so its Interest can only come through the agent.
PRODUCER = """
import { consume, produce } from "@ndn/endpoint";
import { Forwarder } from "@ndn/fw";
import { invoke } from "@ndn/nfdmgmt";
import { TcpTransport } from "@ndn/node-transport";
import { Data, Name } from "@ndn/packet";

const { hostname, port } = new URL(process.env.NDN_CLIENT_TRANSPORT);
const fw = Forwarder.create();
const faces = await Promise.all([{}, { fw }].map((options) => TcpTransport.createFace(options, hostname, +port)));
const result = {};
for (const prefix of process.argv.slice(1)) {
  produce(prefix, async (interest) => new Data(interest.name, Buffer.from("21 C")));
  const { statusCode } = await invoke("rib/register", { name: new Name(prefix) });
  const content = await consume(`${prefix}/now`, { fw, modifyInterest: { lifetime: 2000 } })
    .then((data) => Buffer.from(data.content).toString(), () => null);
  result[prefix] = [statusCode, content];
}
console.log(JSON.stringify(result));
for (const face of faces) face.close();
"""


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """`a` is the user's org and keeps the file, and only `b` has the app. Each has a plain listener."""
    with Sites(tmp_path_factory.mktemp("stock")) as sites:
        a = sites.org("a", apps={}, start=False)
        b = sites.org("b", apps={"sh.toml": SHELL_APP}, start=False)
        for site in (a, b):
            address = sites.address()
            with open(site.dir / "lidc.toml", "a") as config:
                config.write(f'\n[ndn]\nlisten = ["{address}"]\nregister = ["/edu/sensors"]\n')
            site.start().listener = f"tcp://{address}"
        sites.connect(a, b)
        (sites.root / "noise.bin").write_bytes(CONTENT)
        a.lidc("data", "put", "noise.bin", "a/refs/noise.bin")
        a.lidc("data", "share", "a/refs/noise.bin", "--public")
        eventually(lambda: a.sees(b) == b.sees(a) == "alive")
        info = a.json("info")
        org, cluster = info["cluster"].split("/")
        a.home = f"{org}/{info['key'].removeprefix('sha256:')}/agent/{cluster}"
        a.socket = f"unix://{info['socket']}"
        yield a, b


def node():
    if not (EXAMPLES / "node_modules").is_dir():
        missing("NDNts (`npm install` in docs/examples/ndn)")
    return need_program("node")


def run(command, transport, cwd):
    env = os.environ | {"NDN_CLIENT_TRANSPORT": transport}
    return subprocess.run(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )


@pytest.mark.parametrize("program", ["with_app.py", "with_appv2.py", "with_ndnts.mjs"])
@pytest.mark.parametrize("way", ["own socket", "own listener", "another org's listener"])
def test_a_program_runs_a_job_and_fetches_a_public_file(overlay, tmp_path, program, way):
    a, b = overlay
    transport = {"own socket": a.socket, "own listener": a.listener, "another org's listener": b.listener}[
        way
    ]
    interpreter = sys.executable if program.endswith(".py") else node()
    arguments = [a.dir / "keys", a.home, FILE, "sh", f"script=echo by={program}"]
    done = run([interpreter, EXAMPLES / program, *arguments], transport, tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    job, state = done.stderr.decode().split()[:2]
    assert state == "Completed"
    assert a.lidc("logs", job).stdout == f"by={program}\n"
    assert done.stdout == CONTENT
    assert not list(tmp_path.iterdir())


def test_an_ndnts_producer_may_register_only_an_allowed_prefix(overlay):
    a, _ = overlay
    command = [node(), "--input-type=module", "--eval", PRODUCER, "/edu/sensors/roof", "/edu/other"]
    done = run(command, a.listener, EXAMPLES)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {"/edu/sensors/roof": [200, "21 C"], "/edu/other": [403, None]}
