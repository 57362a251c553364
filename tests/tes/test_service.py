"""TES at a real agent, whose partner runs the tasks on a real Kubernetes."""

import json
import os
import shutil
import subprocess
from base64 import b64encode

import pytest

from tests.backends.benches import on_kubernetes
from tests.docs.pages import blocks, shell
from tests.lab import images
from tests.lab.clusters import BUSYBOX
from tests.processes import eventually
from tests.requirements import need_program
from tests.tes.servers import TOOLS, WebStore, need_tool, seaweedfs
from tests.web.api import Api

pytestmark = on_kubernetes
TASKS = "/ga4gh/tes/v1/tasks"
FINAL = ("COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED")


def sh(script, image=BUSYBOX, **more):
    return {"image": image, "command": ["sh", "-c", script]} | more


def with_bash(root):
    images.add_program(images.busybox(root), need_program("bash"), "bin/bash")
    return root


class Service:
    def __init__(self, home, store):
        self.home, self.store = home, store
        self.api, self.admin = Api.of(home, "--user", "ada"), Api.of(home, "--admin")

    def add_store(self, url, **more):
        keys = {"url": url, "users": ["*"], "write": True} | more
        with open(self.home.dir / "lidc.toml", "a") as file:
            file.write("\n[[tes.stores]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items()))
        assert b"now in force: tes.stores" in self.admin.ask("POST", "/v1/reload").content

    def create(self, *executors, **fields):
        task = {"executors": executors, "resources": {"ram_gb": 0.125}} | fields
        return self.api.ask("POST", TASKS, task).json["id"]

    def get(self, task, view="FULL"):
        return self.api.get(f"{TASKS}/{task}?view={view}").json

    def wait(self, task, state="COMPLETE"):
        eventually(lambda: self.get(task, "MINIMAL")["state"] in (state, *FINAL), 200)
        found = self.get(task)
        assert found["state"] == state, json.dumps(found["logs"])
        return found

    def cancel(self, task):
        assert self.api.ask("POST", f"{TASKS}/{task}:cancel").json == {}

    def restart(self):
        self.home.stop(kill=True)
        self.home.start().lidc("jobs")


@pytest.fixture
def service(space, sites, tmp_path):
    home = sites.org("uni-a", apps={})
    k8s = sites.org("lab-b", "--backend", "kubernetes", apps={}, start=False)
    k8s.configure("kubernetes", f'kubeconfig = "{space.cluster.kubeconfig}"\nnamespace = "{space.name}"')
    k8s.configure("kubernetes", 'pull_policy = "Never"')
    k8s.configure("folders", f'work = "{space.lake}"')
    k8s.lidc("apps", "add", "command", "--yes")
    sites.connect(home, k8s.start())
    k8s.lidc("allow", "uni-a", "--add-app", "command")
    eventually(lambda: "lab-b" in home.lidc("apps").stdout)
    (tmp_path / "store").mkdir()
    found = Service(home, tmp_path / "store")
    found.add_store(f"file://{found.store}")
    found.runner = k8s
    return found


def test_executors_run_in_order_on_shared_volumes_and_the_routes_show_it(service, space):
    store, api = service.store, service.api
    (store / "ref/sub").mkdir(parents=True)
    (store / "ref/sub/b").write_text("b\n")
    other = space.cluster.load("localhost/busybox-and-bash:1", with_bash)
    task = service.create(
        sh(
            'cat - /in/ref/sub/b /etc/tool.conf; echo "$A $PWD" >&2; exit 3',
            stdin="/in/a",
            stdout="/vol/first",
        )
        | {"env": {"A": "it's $(a)"}, "workdir": "/vol", "ignore_error": True},
        {
            "image": other,
            "command": ["bash", "-c", "cp /vol/first /out/x.txt; ln -s /out/x.txt /out/d/link; echo 2"],
        },
        name="first task",
        tags={"run": "1", "none": None},
        volumes=["/vol"],
        inputs=[
            {"path": "/in/a", "content": "a\n"},
            {"path": "/etc/tool.conf", "content": "c\n"},
            {"path": "/in/ref", "url": f"file://{store}/ref"},
        ],
        outputs=[
            {"path": "/out/*.txt", "path_prefix": "/out", "url": f"{store}/texts"},
            {"path": "/out/d", "type": "DIRECTORY", "url": f"file://{store}/d"},
            {"path": "/vol/first", "url": f"{store}/first"},
        ],
    )
    failing = service.create(sh("echo why >&2; exit 7"), sh("echo never"), name="second", tags={"run": "2"})
    unread = service.create(sh("true"), inputs=[{"path": "/in/a", "url": f"{store}/none"}])

    full = service.wait(task)
    [log] = full["logs"]
    assert {(store / name).read_text() for name in ("texts/x.txt", "d/link", "first")} == {"a\nb\nc\n"}
    printed = [(one["exit_code"], one["stdout"], one["stderr"]) for one in log["logs"]]
    assert printed == [(3, "a\nb\nc\n", "it's $(a) /vol\n"), (0, "2\n", "")]
    assert log["outputs"][1] == {"url": f"{store}/texts/x.txt", "path": "/out/x.txt", "size_bytes": "6"}
    assert [one["type"] for one in full["inputs"]] == ["FILE", "FILE", "DIRECTORY"]
    assert log["start_time"] <= log["end_time"] and log["metadata"]["cluster"] == "lab-b/main"
    merged = api.get(f"/ndn/k8s/status/{task}/logs").content.decode()
    assert [merged.count(f"step {n} {word}") for n in (1, 2) for word in ("begins", "exited")] == [1] * 4
    [only] = service.wait(failing, "EXECUTOR_ERROR")["logs"][0]["logs"]
    assert (only["exit_code"], only["stderr"]) == (7, "why\n")
    assert (
        "none cannot be read: No such file"
        in service.wait(unread, "SYSTEM_ERROR")["logs"][0]["system_logs"][0]
    )

    basic = service.get(task, "BASIC")
    assert "content" not in basic["inputs"][0] and "system_logs" not in basic["logs"][0]
    assert "stdout" not in basic["logs"][0]["logs"][0]
    service.cancel(task)
    assert api.get(f"{TASKS}/{task}").json == {"id": task, "state": "COMPLETE"}

    def listed(query, asker=api):
        return [one["id"] for one in asker.get(f"{TASKS}?{query}").json["tasks"]]

    assert listed("tag_key=run") == [failing, task]
    assert (
        listed("name_prefix=first") == listed("tag_key=run&tag_value=1") == listed("state=COMPLETE") == [task]
    )
    token = api.get(f"{TASKS}?page_size=2").json["next_page_token"]
    assert api.get(f"{TASKS}?page_size=2&page_token={token}").json == {
        "tasks": [service.get(task, "MINIMAL")]
    }

    bob = Api.of(service.home, "--user", "bob")
    assert listed("", bob) == []
    bob.get(f"{TASKS}/{task}", status=404)
    bob.ask("POST", f"{TASKS}/{task}:cancel", status=404)
    login = {"Authorization": "Basic " + b64encode(f"any:{api.token}".encode()).decode()}
    assert api.get("/ga4gh/tes/v1/service-info", headers=login).json["storage"] == [f"file://{store}"]
    api.get("/v1/jobs", headers=login, status=401)
    Api(api.url).get(TASKS, status=401)
    api.get(f"{TASKS}?page_size=2048", status=400)
    assert "priority" in api.ask("POST", TASKS, {"executors": [sh("true")], "priority": 1}, status=400).error
    outside = {"executors": [sh("true")], "outputs": [{"path": "/out/a", "url": f"{store}-2/a"}]}
    assert "[[tes.stores]]" in api.ask("POST", TASKS, outside, status=403).error


@pytest.mark.long
def test_a_task_outlives_its_agents_at_every_stage_and_a_backup_keeps_it(service, space, tmp_path):
    with WebStore(tmp_path) as web:
        service.add_store(web.url, ca=str(web.ca))
        web.files["/in"], web.held = b"in\n", {"GET", "PUT"}
        task = service.create(
            sh("cat /d/in >>/d/out; until [ -e /d/release ]; do sleep 0.1; done"),
            sh("echo second >>/d/out"),
            inputs=[{"path": "/d/in", "url": f"{web.url}/in"}],
            outputs=[{"path": "/d/out", "url": f"{web.url}/out"}],
        )
        eventually(lambda: web.asked)
        service.home.stop(kill=True)
        web.held = {"PUT"}
        service.home.start()
        # No request comes meanwhile, so the agent has taken up the task by itself.
        [folder] = eventually(lambda: list(space.lake.glob("*/work/d/out")), 200)
        service.wait(task, "RUNNING")
        service.restart()
        service.runner.stop(kill=True)
        service.runner.start()
        (folder.parent / "release").touch()
        eventually(lambda: ("PUT", "/out") in web.asked, 200)
        assert service.get(task)["state"] == "RUNNING"
        service.home.stop(kill=True)
        web.held = set()
        service.home.start().lidc("jobs")
        ended = service.wait(task)
        assert (web.files["/out"], ended["logs"][0]["metadata"]["attempts"]) == (b"in\nsecond\n", "1")
    service.home.lidc("backup", tmp_path / "backup.tar")
    service.home.stop()
    shutil.rmtree(service.home.dir)
    service.home.lidc("restore", tmp_path / "backup.tar")
    service.home.start().lidc("jobs")
    service.api = Api.of(service.home, "--user", "ada")
    assert service.get(task) == ended


@pytest.mark.long
def test_every_way_to_fail_or_cancel_ends_in_its_own_state(service, space, tmp_path):
    def output(name):
        return [{"path": "/out/a", "url": f"{service.store}/{name}"}]

    (service.store / "folder").mkdir()
    once = {"ram_gb": 0.03, "backend_parameters": {"retries": "0"}}
    missing = service.create(sh("true"), outputs=output("missing"))
    unwritable = service.create(sh("echo a >/out/a"), outputs=output("folder"))
    failed = service.create(sh("echo why >/out/a; exit 1"), sh("true"), outputs=output("left"))
    no_image = service.create(sh("true"), sh("true", "localhost/none:1"), resources=once)
    no_memory = service.create(sh("x=a; while :; do x=$x$x; done"), sh("true"), resources=once)
    # The second step would have the link's target mounted, if the first could replace its volume.
    swap = "cd /job/work; rm -rf out; ln -s ../../.. out; echo mine >/out/a"
    swapped = service.create(sh(swap), sh("ls /out"), volumes=["/out"])
    for task, cause in (
        (missing, "out/a"),
        (unwritable, "Is a directory"),
        (no_image, "could not be pulled"),
    ):
        assert cause in " ".join(service.wait(task, "SYSTEM_ERROR")["logs"][0]["system_logs"])
    service.wait(failed, "EXECUTOR_ERROR")
    assert (service.store / "left").read_text() == "why\n"
    assert service.wait(no_memory, "EXECUTOR_ERROR")["logs"][0]["logs"][0]["exit_code"] == 137
    assert service.wait(swapped)["logs"][0]["logs"][1]["stdout"] == "a\n"

    running = service.create(sh("sleep 600"), sh("true"))
    service.wait(running, "RUNNING")
    service.cancel(running)
    service.wait(running, "CANCELED")
    eventually(lambda: not space.items("pods"))
    with WebStore(tmp_path) as web:
        service.add_store(web.url, ca=str(web.ca))
        web.held = {"GET"}
        staging = service.create(sh("true"), inputs=[{"path": "/d/in", "url": f"{web.url}/in"}])
        eventually(lambda: web.asked)
        service.cancel(staging)
        service.restart()
        service.wait(staging, "CANCELED")
    service.api.get(f"/ndn/k8s/status/{staging}", status=404)


@pytest.mark.long
def test_py_tes_moves_files_and_folders_through_seaweedfs(service, tmp_path):
    import tes

    with seaweedfs(tmp_path, "lab") as (s3, endpoint, credentials):
        service.add_store("s3://lab/{user}", endpoint=endpoint, credentials=str(credentials))
        large = os.urandom(20 * 2**20)
        for key, content in (("ada/large", large), ("ada/ref/a b+%", b"a"), ("ada/ref/sub/b", b"")):
            s3.put_object(Bucket="lab", Key=key, Body=content)
        client = tes.HTTPClient(service.api.url, user="ada", password=service.api.token)
        task = client.create_task(
            tes.Task(
                name="copy",
                inputs=[
                    tes.Input(url="s3://lab/ada/ref/sub/b", path="/other/empty"),
                    tes.Input(url="s3://lab/ada", path="/other/all"),
                    tes.Input(url="s3://lab/ada/large", path="/in/large"),
                    tes.Input(url="s3://lab/ada/ref", path="/in/ref", type="DIRECTORY"),
                ],
                outputs=[tes.Output(url="s3://lab/ada/out", path="/out", type="DIRECTORY")],
                executors=[tes.Executor(image=BUSYBOX, command=["cp", "-r", "/in/.", "/out"])],
            )
        )
        service.wait(task)
        assert client.wait(task, timeout=60).state == "COMPLETE"
        for name, content in (("large", large), ("ref/a b+%", b"a"), ("ref/sub/b", b"")):
            assert s3.get_object(Bucket="lab", Key=f"ada/out/{name}")["Body"].read() == content
        full = client.get_task(task, "FULL")
        assert [one.type for one in full.inputs] == ["FILE", "DIRECTORY"] * 2
        assert len(full.logs[0].outputs) == 3
        assert [one.name for one in client.list_tasks("BASIC").tasks] == ["copy"]
        assert client.get_service_info().type["artifact"] == "tes"
        client.cancel_task(task)

        def refusal(url):
            unread = service.create(sh("true"), inputs=[{"path": "/in/a", "url": url}])
            return service.wait(unread, "SYSTEM_ERROR")["logs"][0]["system_logs"][0]

        assert refusal("s3://lab/ada/none").endswith("there is no such object")
        credentials.write_text(credentials.read_text().replace("tes-secret", "bad-secret"))
        assert refusal("s3://lab/ada/large").endswith("its server answers 403 SignatureDoesNotMatch")
    assert "-secret" not in service.home.log.read_text()


WORKFLOW = """\
version 1.0
workflow words {
  input { Array[File] texts }
  scatter (text in texts) { call split { input: text = text } }
  call gather { input: parts = flatten(split.parts) }
  output { String all = gather.all }
}
task split {
  input { File text }
  command <<< for word in $(cat ~{text}); do echo $word >$word.part; done >>>
  output { Array[File] parts = glob("*.part") }
  runtime { docker: "localhost/busybox-and-bash:1"  memory: "128 MB" }
}
task gather {
  input { Array[File] parts }
  command <<< echo $(sort ~{sep=" " parts}) >>>
  output { String all = read_string(stdout()) }
  runtime { docker: "localhost/busybox-and-bash:1"  memory: "128 MB" }
}
"""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_cromwell_scatters_and_gathers_with_the_manuals_settings(service, space):
    space.cluster.load("localhost/busybox-and-bash:1", with_bash)
    folder, [settings] = service.store, blocks("tes", "hocon")
    for name, text in (("a", "fig date"), ("b", "cherry"), ("c", "apple banana")):
        (folder / name).write_text(text)
    (folder / "words.wdl").write_text(WORKFLOW)
    (folder / "inputs.json").write_text(json.dumps({"words.texts": [str(folder / name) for name in "abc"]}))
    (folder / "lidc.conf").write_text(settings.replace("/data/ada", str(folder)))
    env = os.environ | {"URL": service.api.url, "TOKEN": service.api.token}
    env["PATH"] = f"{TOOLS}/bin:{TOOLS}/lib/jvm/bin:{env['PATH']}"
    command = [need_tool("cromwell"), "-Dconfig.file=lidc.conf", "run", "words.wdl", "-i", "inputs.json"]
    done = subprocess.run([*command, "-m", "ran.json"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    assert json.loads((folder / "ran.json").read_text())["outputs"] == {
        "words.all": "apple banana cherry date fig"
    }
    assert len(service.api.get(f"{TASKS}?state=COMPLETE").json["tasks"]) == 4


@pytest.mark.long
def test_the_manuals_first_command_works(service, space):
    space.cluster.load("docker.io/library/alpine:latest", images.busybox)
    shell(service.home, blocks("tes", "sh")[0])
    service.api = Api.of(service.home)
    [task] = service.api.get(TASKS).json["tasks"]
    assert service.wait(task["id"])["logs"][0]["logs"][0]["stdout"] == "hello\n"
