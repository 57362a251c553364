import json

import pytest

from lidc_agent.backends import probe
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from tests.backends.jobs import SIZE, make_app, make_task, run, stage

why_not = LocalBackend(SIZE, Wrapping()).why_not


def site(*setup):
    return f"[site]\nsetup = {json.dumps(setup)}\n"


@pytest.fixture
def tools(tmp_path):
    folder = tmp_path / "tools"
    folder.mkdir()
    for name, text in (("greet", '#!/bin/sh\necho "$GREETING"\n'), ("broken", "#!/no/such/interpreter\n")):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def test_setup_prepares_the_program_without_touching_its_output_or_folder(tmp_path, tools):
    lines = site(f"PATH={tools}:$PATH  # a comment", "export GREETING=hi", "echo loading; cd /")
    task = make_task(tmp_path, ["sh", "-c", "greet; touch here"], f'stdout = "out"\n{lines}')
    starts = []
    assert run(task, lambda: starts.append(1)).outcome == "succeeded"
    assert starts == [1]
    assert (task.workspace.work / "out").read_text() == "hi\n"
    assert (task.workspace.work / "here").exists()
    assert "loading" in task.workspace.log.read_text()


def test_the_login_profile_does_not_lose_the_agents_path(tmp_path, tools, monkeypatch):
    monkeypatch.setenv("PATH", str(tools), prepend=":")
    task = make_task(tmp_path, ["greet"], site("true"))
    assert why_not(task.app) is None
    assert run(task).outcome == "succeeded"


def test_setup_never_sees_a_parameter_and_no_shell_parses_one(tmp_path):
    text = "$(touch made); `touch made` 'a' \"b\" * \\\n"
    more = 'stdout = "out"\nparams.text = {}\n' + site('echo "saw [$*]"', "set -- other")
    task = stage(tmp_path, make_app(tmp_path, ["printf", "%s", "{text}"], more), {"text": (text,)})
    run(task)
    assert (task.workspace.work / "out").read_text() == text
    assert "saw []" in task.workspace.log.read_text()
    assert not (task.workspace.work / "made").exists()


@pytest.mark.parametrize("line", ["false", "no-such-module load", "exit 0", "return", "if then"])
def test_a_failing_setup_line_is_lost_and_the_app_is_not_offered(tmp_path, line):
    task = make_task(tmp_path, ["touch", "ran"], site("true", line, "true"))
    ended = run(task, lambda: pytest.fail("started"))
    assert ended.outcome == "lost"
    assert "setup line 2" in ended.reason
    assert not (task.workspace.work / "ran").exists()
    assert line in why_not(task.app)


@pytest.mark.parametrize("program", ["no-such-program", "broken"])
def test_a_program_that_cannot_start_after_setup_is_lost(tmp_path, tools, program):
    ended = run(make_task(tmp_path, [program], site(f"PATH={tools}:$PATH")))
    assert ended.outcome == "lost"
    assert program in ended.reason


def test_the_programs_own_status_127_is_its_failure(tmp_path):
    ended = run(make_task(tmp_path, ["sh", "-c", "exit 127"], site("true")))
    assert (ended.outcome, ended.exit_code) == ("failed", 127)


def test_an_app_is_offered_only_if_its_program_is_found(tmp_path, tools):
    def cause(program, more=""):
        return why_not(make_app(tmp_path, [program], more))

    assert cause("{python}") is None
    assert cause(str(tools / "greet")) is None
    assert cause("greet", f'site.env.PATH = "{tools}"') is None
    assert cause("greet", site(f"PATH={tools}:$PATH")) is None
    assert "'greet' was not found" in cause("greet")
    assert "'greet' was not found" in cause("greet", site("true"))
    assert "'greet' was not found" in cause("greet", site("greet() { true; }"))
    assert "not executable" in cause("/etc/passwd")
    assert cause("/etc/passwd", site("true"))
    assert "full path" in cause("./greet")


def test_looking_for_a_program_does_not_run_it(tmp_path):
    assert why_not(make_app(tmp_path, ["touch", str(tmp_path / "ran")], site("true"))) is None
    assert not (tmp_path / "ran").exists()


def test_setup_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "SETUP_TIMEOUT_S", 0.2)
    assert "did not finish" in why_not(make_app(tmp_path, ["true"], site("sleep 600")))
