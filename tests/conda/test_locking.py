"""The real solver and pip resolver, on a channel and wheels that the test builds."""

import asyncio
import hashlib
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lidc_agent.client.conda import environments, locking
from lidc_agent.client.progress import Display
from lidc_agent.errors import LidcError
from tests.conda.channel import Channel, wheel, with_greet


class Recorded(Display):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@pytest.fixture
def channel(tmp_path, monkeypatch):
    made = with_greet(tmp_path / "channel")
    monkeypatch.setattr(locking, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setenv("CONDA_CHANNELS", made.url)
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    return made


def lock_of(source, platform=None, gpu=False, refresh=False, display=None):
    return asyncio.run(environments.lock_of(source, platform, gpu, refresh, display or Display()))


def names(packages):
    return [one.file_name.removesuffix("-0.tar.bz2") for one in packages]


def test_it_is_solved_for_the_clusters_platform_and_not_for_this_machine(channel):
    for subdir, version in (("linux-64", "1.0"), ("linux-aarch64", "2.0"), ("osx-arm64", "3.0")):
        channel.add("tool", version, subdir=subdir, depends=["__linux", "__glibc >=2.17"])
    channel.add("tool", "4.0", subdir="linux-aarch64", depends=["__glibc >=2.34"])
    channel.add("tool", "5.0", subdir="linux-64", depends=["__cuda >=12"])
    assert names(lock_of("tool", "linux-aarch64").packages) == ["tool-2.0"]
    assert names(lock_of("tool", gpu=True).packages) == ["tool-5.0"]
    with pytest.raises(LidcError, match=r"(?s)cannot be solved for linux-64.*__cuda >=12.*--gpu 1"):
        lock_of("tool=5")


def test_a_description_keeps_its_versions_without_the_network_until_it_is_refreshed(channel, monkeypatch):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *details):
            asked.append(self.path)

        def end_headers(self):
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def send_head(self):
            del self.headers["If-Modified-Since"]  # It counts whole seconds.
            return super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=channel.root.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("CONDA_CHANNELS", f"http://127.0.0.1:{server.server_port}/channel")
        first = lock_of("greet", display=(display := Recorded()))
        assert names(first.packages) == ["word-2.0", "greet-1.0"]
        assert [note.split()[0] for note in display.notes] == ["Solving", "Downloading"]
        channel.add("word", "3.0")
        asked.clear()
        assert (lock_of("greet"), asked) == (first, [])
        assert names(lock_of("greet", refresh=True).packages) == ["word-3.0", "greet-1.0"]
        assert [path for path in asked if path.endswith(".tar.bz2")] == ["/channel/noarch/word-3.0-0.tar.bz2"]
        server.shutdown()


def test_a_later_channel_serves_only_where_an_earlier_one_has_no_solution(channel, tmp_path):
    later = Channel(tmp_path / "later")
    later.add("word", "3.0")
    for spec, expected in (("word", "word-2.0"), ("word>2", "word-3.0"), (f"{later.url}::word", "word-3.0")):
        (tmp_path / "env.yml").write_text(f"channels: [./channel, ./later]\ndependencies: ['{spec}']")
        assert names(lock_of(tmp_path / "env.yml").packages) == [expected]


def test_a_download_must_have_its_listed_hash(channel, tmp_path):
    file = channel.add("tool")
    (tmp_path / "list.txt").write_text(
        f"@EXPLICIT\n{file.as_uri()}#{hashlib.md5(file.read_bytes()).hexdigest()}"
    )
    assert lock_of(tmp_path / "list.txt").packages[0].sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    channel.add("other").write_bytes(b"swapped")
    with pytest.raises(LidcError, match=r"other-1.0-0.tar.bz2 does not have the hash"):
        lock_of("other")


def test_pip_packages_are_locked_for_the_cluster_around_what_conda_installs(channel, tmp_path):
    metadata = "Name: Base\nVersion: 1.0\nProvides-Extra: more\nRequires-Dist: added; extra == 'more'\n"
    channel.add("python", "3.12.1")
    channel.add("pip")
    channel.add("base", files={"lib/python3.12/site-packages/base-1.0.dist-info/METADATA": metadata})
    needs = "base[more]", "on_arm; platform_machine == 'aarch64'", "on_mac; sys_platform == 'darwin'"
    for system in (
        "macosx_11_0_arm64",
        "manylinux_2_34_aarch64",
        "manylinux2014_aarch64",
        "manylinux2014_x86_64",
    ):
        wheel(tmp_path / "wheels", "tool", requires=needs, tag=f"cp312-cp312-{system}")
    for name in ("base", "added", "on_arm", "on_mac"):
        wheel(tmp_path / "wheels", name, "2.0")
    (tmp_path / "wheels/sourceonly-1.0.tar.gz").touch()

    def wheels_for(*lines):
        pip = "".join(f"\n  - {line}" for line in ("--no-index", "-f wheels", *lines))
        (tmp_path / "env.yml").write_text(f"dependencies:\n- base\n- pip:{pip}")
        return [one.file_name for one in lock_of(tmp_path / "env.yml", "linux-aarch64").wheels]

    assert wheels_for("tool") == [
        "added-2.0-py3-none-any.whl",
        "on_arm-2.0-py3-none-any.whl",
        "tool-1.0-cp312-cp312-manylinux2014_aarch64.whl",
    ]
    assert wheels_for("base>=2", "wheels/on_mac-2.0-py3-none-any.whl") == [
        "base-2.0-py3-none-any.whl",
        "on_mac-2.0-py3-none-any.whl",
    ]
    with pytest.raises(LidcError, match=re.compile("pip packages cannot be locked.*sourceonly", re.DOTALL)):
        wheels_for("sourceonly")
