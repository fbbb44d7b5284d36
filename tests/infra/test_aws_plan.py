"""What a launch would send, and its user data run with stand-in programs. Nothing here calls AWS."""

import json
import os
import shutil
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.clock import Deadline
from qedflow.core.config.loading import load_settings
from qedflow.core.errors import InputError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.problems.reader import read_problems
from qedflow.infra.aws.payload import archive, pack, source_files

CONFIG = """
preset = "b300-pair"
[run]
prompts = "mine"
[endpoints.default]
base_url = "https://a.example/v1"
model = "kimi"
api_key = "sk-in-the-file"
prices = "deepinfra-kimi-k3"
extra_body = { chat_template_kwargs = { thinking = true } }
[endpoints.Second-Judge]
base_url = "https://b.example/v1"
model = "gpt"
api_key_env = "JUDGE_KEY"
"""
STAND_IN = """#!/bin/bash
call="${0##*/} $*"
[[ $call == "sleep 60" || $call == socat* ]] || echo "$call" >>"$QEDFLOW_BOOT_ROOT/calls"
[[ -n $FAILING && $call == $FAILING* ]] && { echo "$FAILING broke" >&2; exit 1; }
case $call in
"aws configure"*) echo '{"Version": 1}' ;;
"aws ssm"*) echo 'sk-$(from) "the store"' ;;
*--recursive*) cp "$QEDFLOW_BOOT_ROOT"/s3/*.tar.gz "${@: -1}" ;;
"aws s3 cp"*last-copy*) [[ -n $STALLED ]] && exec tail -f /dev/null ;;&
"aws s3 cp"*) cp "$4" "$QEDFLOW_BOOT_ROOT/s3/" ;;
"docker container"*) exit 1 ;;
"docker start"*) cp -r "$QEDFLOW_BOOT_ROOT/ended/state" "$QEDFLOW_BOOT_ROOT/var/lib/qedflow/output" ;;
"sleep 60") exit 1 ;;  # Ends the loop that sends the log each minute.
esac
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("botocore.session.Session.__init__", lambda *_: pytest.fail("AWS was called"))
    Path("problem.tex").write_text(r"Show that $\pi > 3$.")


def dry_run(*flags):
    arguments = ["aws", "launch", "problem.tex", "--dry-run", "--json", *flags]
    return json.loads(CliRunner().invoke(make_app(), arguments, catch_exceptions=False).stdout)


def boot(root, *flags, failing="", seconds_left=3600, uploaded=True, stalled=False):
    """The calls that the user data makes, in order. The run ends with ``seconds_left`` to its deadline."""
    (root / "user-data").write_text(dry_run(*flags)["user_data"])
    for folder in ("bin", "s3"):
        (root / folder).mkdir()
    for name in ("folders", "source"):
        (root / f"s3/{name}.tar.gz").write_bytes(archive({}))
    for name in ("aws", "dnf", "docker", "shutdown", "sleep", "socat", "systemctl"):
        (root / "bin" / name).write_text(STAND_IN)
        (root / "bin" / name).chmod(0o755)
    # Only the stand-ins and these can be found, so no slip reaches the real shutdown.
    for name in [
        "cat",
        "chmod",
        "cp",
        "date",
        "gzip",
        "install",
        "kill",
        "mkdir",
        "mv",
        "tail",
        "tar",
        "timeout",
        "xargs",
    ]:
        if real := shutil.which(name):
            (root / "bin" / name).symlink_to(real)
    env = {"PATH": str(root / "bin"), "QEDFLOW_BOOT_ROOT": str(root), "FAILING": failing}
    env["STALLED"] = "1" * stalled
    ended, deadline = OutputFolder(root / "ended"), Deadline.starting(time.time() + seconds_left - 60, 60)
    ended.write_manifest(Manifest(run_id="r", deadline=deadline, input=root, problems=(), config=root))
    if uploaded:
        ended.uploaded.touch()
    subprocess.run(["/bin/bash", root / "user-data"], env=env, check=False, timeout=120)
    return (root / "calls").read_text().splitlines()


@pytest.mark.slow
def test_a_dry_run_needs_only_the_input_and_shows_the_price():
    plan = dry_run()
    assert plan["instance_type"] == "r7i.2xlarge"
    assert 0.53 < plan["hourly_usd"] < 0.56
    assert {"instance", "role", "security group"} <= {row["kind"] for row in plan["resources"]}
    assert any("No model endpoint" in warning for warning in plan["warnings"])
    assert dry_run("--instance-type", "z9.huge")["hourly_usd"] is None


@pytest.mark.slow
def test_the_hard_stop_follows_a_later_start():
    plan = dry_run("--at", "2099-01-05 18:00", "--timezone", "Europe/Zurich", "--deadline", "2h")
    assert datetime.fromisoformat(plan["hard_stop"]) == datetime(2099, 1, 5, 19, 30, tzinfo=UTC)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--name", "*"), ("--name", "a/b"), ("--image", "x; reboot")])
def test_a_name_that_a_policy_or_shell_would_misread_is_refused(flags):
    with pytest.raises(InputError):
        dry_run(*flags)


def test_the_container_gets_the_same_settings_and_problems_from_files_without_keys(tmp_path):
    Path("mine").mkdir()
    Path("mine/solve.j2").write_text("Prove it.")
    Path("mine/secrets.env").write_text("KEY=1")
    Path("qedflow.toml").write_text(CONFIG)
    environ = {"JUDGE_KEY": "sk-in-a-variable", "QEDFLOW_DEADLINE": "90m", "OPENALEX_API_KEY": "sk-alex"}
    here, problems = load_settings(Path("qedflow.toml"), environ), read_problems(Path("problem.tex")).problems
    payload = pack(problems, here, environ)
    assert "sk-" not in payload.config
    assert list(payload.files) == ["prompts/solve.j2"]

    Path("there.toml").write_text(payload.config)
    Path("input.json").write_text(payload.input)
    keys = {name: key.get_secret_value() for name, key in payload.keys.items()}
    there = load_settings(Path("there.toml"), keys)
    moved = {"run": {"prompts"}, "endpoints": {"__all__": {"api_key_env"}}}
    assert there.model_dump(exclude=moved) == here.model_dump(exclude=moved)
    assert there.run.prompts == tmp_path / "prompts"
    assert [e.api_key for e in there.endpoints.values()] == [e.api_key for e in here.endpoints.values()]
    assert keys[there.literature.openalex_key_env] == "sk-alex"
    assert read_problems(Path("input.json")).problems == problems


def test_the_source_holds_only_tracked_files_that_are_packaged(tmp_path):
    root = tmp_path / "clone"
    (root / "core").mkdir(parents=True)
    (root / "pyproject.toml").write_text(
        '[tool.setuptools]\npackages = ["q", "q.core"]\npackage-data = { "q.core" = ["*.toml"] }'
    )
    for name in (
        "Dockerfile",
        "qedflow.toml",
        "secrets.env",
        "core/a.py",
        "core/b.toml",
        "core/qedflow.toml",
    ):
        (root / name).touch()
    env = {"PATH": os.environ["PATH"]}
    subprocess.run("git init -q && git add .", shell=True, cwd=root, env=env, check=True)
    (root / "my_keys.py").touch()
    assert list(source_files(root)) == ["Dockerfile", "core/a.py", "core/b.toml", "pyproject.toml"]


@pytest.mark.slow
def test_the_instance_waits_runs_uploads_and_only_then_shuts_down(tmp_path, monkeypatch):
    for name, value in {"BASE_URL": "https://a.example/v1", "MODEL": "m", "API_KEY": "sk-mine"}.items():
        monkeypatch.setenv(f"QEDFLOW_{name}", value)
    start = datetime.fromtimestamp(time.time() + 7200, UTC).strftime("%Y-%m-%d %H:%M")
    calls = boot(tmp_path, "--image", "me/qedflow:1", "--deadline", "1h", "--at", start, "--timezone", "UTC")
    assert 200 <= int(calls[0].removeprefix("shutdown -h +")) <= 210
    steps = ("docker pull", "docker create", "sleep ", "docker start", "last-copy", "shutdown -h now")
    places = [next(n for n, call in enumerate(calls) if step in call) for step in steps]
    assert places == sorted(places)
    assert "--network bridge" in calls[places[1]]
    latest_end = int(calls[places[1]].split("_QEDFLOW_LATEST_END=")[1].split()[0])
    assert 185 <= (latest_end - time.time()) / 60 <= 195
    assert (tmp_path / "run/qedflow/keys.env").read_text() == "".join(
        f'{name}=sk-$(from) "the store"\n' for name in ("ENDPOINT_KEY_1", "QEDFLOW_PASSWORD")
    )
    assert json.loads((tmp_path / "run/qedflow/aws/credentials.json").read_text()) == {"Version": 1}
    assert (tmp_path / "var/lib/cloud/scripts/per-boot/qedflow").exists()
    assert "sk-" not in (tmp_path / "s3/boot.log").read_text() + "".join(calls)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["dnf install", "docker build"])
def test_a_failed_set_up_sends_its_log_and_shuts_down(tmp_path, failing):
    calls = boot(tmp_path, failing=failing)
    assert "docker start --attach qedflow" not in calls
    assert "shutdown -h now" in calls
    assert f"{failing} broke" in (tmp_path / "var/lib/qedflow/boot.log").read_text()
    assert "Ended with status 1" in (tmp_path / "s3/boot.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds_left", "uploaded", "sent"), [(3600, True, True), (0, True, False), (0, False, True)]
)
def test_a_copy_is_sent_after_the_deadline_only_if_s3_lacks_the_run(tmp_path, seconds_left, uploaded, sent):
    calls = boot(tmp_path, seconds_left=seconds_left, uploaded=uploaded)
    assert (tmp_path / "s3/last-copy.tar.gz").exists() == sent
    assert "shutdown -h now" in calls


@pytest.mark.slow
def test_a_copy_that_stalls_is_given_up_by_the_deadline(tmp_path):
    assert "shutdown -h now" in boot(tmp_path, seconds_left=7, stalled=True)
    assert "No time is left for the copy" in (tmp_path / "s3/boot.log").read_text()
