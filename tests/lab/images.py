"""Container images made of this machine's own programs, since no registry is in reach of the test cluster."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import lidc_agent
from tests.lab.namespaces import sh
from tests.requirements import need_program

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


def busybox(root):
    for folder in ("bin", "etc", "tmp", "proc", "dev", "sys"):
        (root / folder).mkdir(parents=True)
    add_program(root, need_program("busybox"), "bin/busybox")
    for applet in set(sh("busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    return root


def blast(root):
    """A shell and its tools, as in NCBI's image, and nothing of ours."""
    add_program(busybox(root), need_program("blastn"), "bin/blastn")
    return root


def python(root):
    """This Python, with no packages."""
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    inside = busybox(root) / "usr/local/lib" / library.name
    skipped = shutil.ignore_patterns(
        "test", "site-packages", "config-*", "*.opt-?.pyc", "idlelib", "ensurepip"
    )
    shutil.copytree(library, inside, ignore=skipped)
    add_program(root, program, "usr/local/bin/python3")
    for extension in list(inside.rglob("*.so")):
        add_libraries(root, extension)
    (root / "usr/bin").mkdir(exist_ok=True)
    (root / "usr/bin/env").symlink_to("/bin/busybox")
    # Every image with glibc has these, whether or not its own programs use them.
    for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libgcc_s.so.1"):
        shutil.copy(Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), name), root / "usr/lib")
    return root


def agent(root):
    """This Python, this source, and only the packages that pyproject.toml asks for."""
    packages = python(root) / "usr/local/lib" / Path(sysconfig.get_path("stdlib")).name / "site-packages"
    shutil.copytree(Path(lidc_agent.__file__).parent, packages / "lidc_agent")
    for found in _needed(tomllib.loads(PROJECT.read_text())["project"]["dependencies"], {}).values():
        for file in (file for file in found.files if ".." not in file.parts and file.locate().is_file()):
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file.locate(), packages / file)
    for extension in list(packages.rglob("*.so")):
        add_libraries(root, extension)
    sh(sys.executable, "-m", "compileall", "-q", packages / "lidc_agent")
    (root / "bin/lidc").write_text("#!/usr/local/bin/python3\nfrom lidc_agent.cli import main\nmain()\n")
    (root / "bin/lidc").chmod(0o755)
    return root


def add_program(root, source, target):
    (root / target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, root / target)
    add_libraries(root, source)


def add_libraries(root, binary):
    listed = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
    for named, path in re.findall(r"^\s*(\S+ => )?(/\S+) \(", listed, re.MULTILINE):
        target = root / "usr/lib" / Path(path).name if named else root / path.lstrip("/")
        if not (target.exists() or Path(path).is_relative_to(root)):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)


def pack(root, tag, command=()):
    """As `docker save` would."""
    folder = root.with_name(f"{root.name}.image")
    folder.mkdir()
    sh("tar", "--numeric-owner", "-C", root, "-cf", folder / "layer.tar", ".")
    with open(folder / "layer.tar", "rb") as layer:
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
    (folder / "config.json").write_text(_config(f"sha256:{digest}", command))
    (folder / "manifest.json").write_text(
        json.dumps([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}])
    )
    sh("tar", "-C", folder, "-cf", root.with_suffix(".tar"), "config.json", "manifest.json", "layer.tar")
    shutil.rmtree(folder)
    return root.with_suffix(".tar")


def _config(layer_digest, command=()):
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [layer_digest]},
    }
    return json.dumps(config)


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry(ThreadingHTTPServer):
    """Serves one image on loopback. The first `failures` pulls fail, and its layer is slow to come."""

    def __init__(self, root, failures, layer_takes_s):
        super().__init__(("127.0.0.1", 0), _Pull)
        self.failures, self.layer_takes_s = failures, layer_takes_s
        self.image = f"127.0.0.1:{self.server_port}/slow:1"
        (root / "etc/registry").write_text(self.image)  # So that no node has the layer already.
        self.layer = subprocess.check_output(["tar", "--numeric-owner", "-C", root, "-c", "."])
        config = _config(_digest(self.layer)).encode()

        def part(kind, content):
            return {
                "mediaType": f"application/vnd.oci.image.{kind}",
                "digest": _digest(content),
                "size": len(content),
            }

        parts = {"config": part("config.v1+json", config), "layers": [part("layer.v1.tar", self.layer)]}
        manifest = json.dumps({"schemaVersion": 2} | parts).encode()
        self.contents = {"": b"{}", "1": manifest} | {
            _digest(each): each for each in (manifest, config, self.layer)
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Pull(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.contents.get(self.path.rpartition("/")[2])
        if content is None or self.server.failures:
            self.server.failures = max(0, self.server.failures - 1)
            self.send_error(404)
            return b""
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Docker-Content-Digest", _digest(content))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if content is self.server.layer:
            time.sleep(self.server.layer_takes_s)
        self.wfile.write(content)


def _needed(requirements, found):
    for wanted in map(Requirement, requirements):
        if wanted.name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found[wanted.name] = metadata.distribution(wanted.name)
            _needed(found[wanted.name].requires or (), found)
    return found
