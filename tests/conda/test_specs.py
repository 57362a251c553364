"""What `--conda` takes, as people write it."""

import pytest

from lidc_agent.client.conda import specs
from lidc_agent.client.conda.lock import Lock, Package, parse_lock
from lidc_agent.errors import UsageError
from lidc_agent.protocol.request import Request

USUAL = """\
# Made for the paper
name: café
channels: [conda-forge, nodefaults]
dependencies:
- python=3.10  # not 3.1
- "numpy >=1.26,<3"
- sel(osx): appnope
- sel(linux): strace
- pip:
  - humanize==4.9
variables:
  LEVEL: 1.10
prefix: /Users/ada/miniforge3/envs/paper
"""
SHA = "ab" * 32


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    monkeypatch.delenv("CONDA_CHANNELS", raising=False)


def read(tmp_path, text, name="environment.yml"):
    (tmp_path / name).write_text(text)
    return specs.read([str(tmp_path / name)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_environment_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "env.yaml").write_text(USUAL, encoding, newline=newline)
    wanted = specs.read([tmp_path / "env.yaml"])
    assert wanted.specs == ["python=3.10", "numpy >=1.26,<3", "strace"]
    assert (wanted.pip, wanted.variables) == (["humanize==4.9"], {"LEVEL": "1.10"})


def test_one_that_was_copied_from_a_web_page_is_read_too(tmp_path):
    wanted = read(tmp_path, "dependencies:\n  - a\n  - pip:\n    - b\nname: x".replace(" ", "\xa0"))
    assert (wanted.specs, wanted.pip) == (["a"], ["b"])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("python=3.12 numpy", ["python=3.12", "numpy"]),
        ("python >=3.10, <3.13, scipy 1.14", ["python >=3.10, <3.13", "scipy 1.14"]),
        ("a,conda-forge/label/dev::b", ["a", "conda-forge/label/dev::b"]),
        ("a[version='1', build=x] b", ["a[version='1', build=x]", "b"]),
    ],
)
def test_one_value_may_name_several_packages(typed, expected):
    assert specs.read([typed]).specs == expected


def test_an_exported_list_keeps_its_pip_packages(tmp_path):
    wanted = read(tmp_path, "# platform: linux-64\nzlib=1.3=h4_1\ntqdm=4.66.1=pypi_0\n", "spec.txt")
    assert (wanted.specs, wanted.pip) == (["zlib=1.3=h4_1"], ["tqdm==4.66.1"])


def test_requirement_files_are_read_from_the_environment_files_folder(tmp_path):
    (tmp_path / "needs").mkdir()
    (tmp_path / "needs/a.txt").write_text("--pre\none  # why\n-r b.txt\n")
    (tmp_path / "needs/b.txt").write_text("two \\\n  >=2\n./x-1-py3-none-any.whl")
    wanted = read(tmp_path, "dependencies:\n- pip:\n  - -r file:needs/a.txt")
    assert [" ".join(line.split()) for line in wanted.pip] == [
        "one",
        "two >=2",
        (tmp_path / "needs/x-1-py3-none-any.whl").as_uri(),
    ]
    assert wanted.pip_options == ["--prerelease=allow"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dependencies:\n- pip:\n  - -e .", "`-e .` is source code"),
        (
            "dependencies:\n- pip:\n  - tool @ git+https://ada:pw@example.org/tool",
            "git+https://example.org/tool`",
        ),
        ("dependencies:\n- pip:\n  - ./tool", "`./tool` is source code"),
        ("dependencies:\n- pip:\n  - --no-binary tool", "--no-binary tool"),
        ("dependencies:\n- pip:\n  - --pre tool", "tool on lines of their own"),
        ("dependencies:\n- pip\n  - tool", "several lines run together"),
        ("dependencies:\n- python\npip:\n- tool", "`pip:` belongs in the list"),
        ("dependencies:\n- a\ndependencies:\n- b", "line 3: `dependencies` is there twice"),
        ("channel: [x]\ndependencies: [a]", "Did you mean 'channels'?"),
        ("dependencies:\n\t- a", "no tabs"),
        ("dependencies:\n- python: 3.12", "write NAME=VERSION"),
        ("name: empty", "lists no `dependencies:`"),
        ("version: 1\npackage: []", "another tool's lock"),
        ("@EXPLICIT\nhttps://example.org/c/osx-arm64/a-1-0.conda", "is for osx-arm64"),
        ("@EXPLICIT\nhttps://example.org/c/noarch/a-1-0.conda#abc", "line 2"),
        ("@EXPLICIT\n# pip tool @ https://example.org/tool.tar.gz", "pip package tool is not a wheel"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, text)
    assert words in str(raised.value)


def test_a_lock_reads_back_as_it_was_written_without_its_secrets():
    packages = (Package("https://ada:pw@example.org/t/TOKEN/c/linux-aarch64/a-1-0.conda", SHA),)
    wheels = (Package("https://example.org/b-1%2Bcpu-py3-none-any.whl?key=TOKEN", SHA),)
    lock = Lock("linux-aarch64", packages, wheels, {"A": 'two\n"lines"'})
    again = parse_lock(lock.text.replace("\n", "\r\n"), "lock")
    assert (again.text, again.variables) == (lock.text, lock.variables)
    assert [one.file_name for one in again.files] == ["a-1-0.conda", "b-1+cpu-py3-none-any.whl"]
    assert "TOKEN" not in lock.text and "pw" not in lock.text


def test_the_users_conda_settings_give_channels_only_where_none_is_named(tmp_path):
    (tmp_path / "condarc").write_text("channels: [ours]\nchannel_alias: https://mirror.example")
    assert (specs.read(["a"]).channels, specs.read(["a"]).channel_alias) == (
        ["ours"],
        "https://mirror.example",
    )
    assert read(tmp_path, USUAL).channels == ["conda-forge", "nodefaults"]


@pytest.mark.parametrize(
    "name", ["lake:a/x/conda-linux-aarch64@3", "/ndn/k8s/data/a/conda-linux-aarch64/v=3"]
)
def test_an_environments_name_says_which_runners_can_take_it(name):
    assert Request("command", params={"Conda": (name,)}).features == ("conda-linux-aarch64",)
    assert Request("other", params={"conda": (name,)}).features == ()
