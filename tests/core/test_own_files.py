"""qedflow replaces only bytes that it wrote, and opens nothing that the user keeps private."""

import os
import shutil
from pathlib import Path

import pytest
from recorded import Recorded, command
from running import PLAIN, qedflow, results, write_problems
from simulation import Simulator

from qedflow.core.journal.records import Status
from qedflow.core.output.files import SHARED_VARIABLE, share_in_container
from qedflow.core.output.folder import OutputFolder, write_output
from qedflow.tools.agent.workspace import Workspace

EDIT = b"% an afternoon's work\n"
RUN_FILES = ["results.json", "report.html", "progress.json", "token_usage.jsonl"]
DRAFTS = ["drafts/a.tex", "drafts/a.findings.txt", "drafts/partial/a.tex"]


@pytest.fixture(autouse=True)
def own_cache_and_signals(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("qedflow.cli.starting.signal.signal", lambda *_: None)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.fixture
def run(tmp_path):
    run = Recorded(tmp_path / "out", "a")
    run.append("a", Status())
    run.call("a", "r1/solve")
    assert command("export", run.root).code == 0
    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(path, data=EDIT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def kept(root):
    return [path.read_bytes() for path in OutputFolder(root).files.copies()]


@pytest.mark.parametrize(
    "name", ["a.tex", "a.pdf", *RUN_FILES, *DRAFTS, "state/ballast", "state/run.json", "state/run.lock"]
)
def test_a_first_start_refuses_before_any_write_when_a_file_of_the_users_is_in_the_way(tmp_path, name):
    problems = write_problems(tmp_path, "a")
    put(tmp_path / name)
    before = contents(tmp_path)
    done = command("run", problems, "--out", ".")
    assert done.code == 2 and name.split("/")[0] in done.err and contents(tmp_path) == before


@pytest.mark.parametrize("flags", [(), ("--contest",)])
def test_the_input_is_never_replaced(tmp_path, flags):
    problems = write_problems(tmp_path, "a").rename("results.json")
    before = contents(tmp_path)
    assert command("run", problems, "--out", ".", *flags).code == 2 and contents(tmp_path) == before


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", ["p0.tex", "p0.pdf", *RUN_FILES, "drafts/partial/p0.tex"])
def test_a_hand_edit_is_kept_once_and_named(run, name, recorded, caplog):
    if not recorded:
        shutil.rmtree(run.folder.state / "written")
    path = run.root / name
    edited = put(path, (path.read_bytes() if path.exists() else b"") + EDIT).read_bytes()
    if name == "p0.pdf":
        run.folder.tex("p0").unlink()  # Only a new answer replaces a PDF.
    for _ in range(2):
        assert command("export", run.root).code == 0
    (copy,) = run.folder.files.copies()
    assert copy.read_bytes() == edited and str(copy) in caplog.text
    assert f"{name} was kept as {copy.name}" in (copy.parent / "qedflow-kept.txt").read_text()


def test_a_folder_without_records_raises_no_alarm_and_loses_no_edit_that_keeps_a_files_form(run, caplog):
    shutil.rmtree(run.folder.state / "written")
    put(run.folder.report, run.folder.report.read_bytes().replace(b"</body>", EDIT + b"</body>"))
    for _ in range(3):
        assert command("export", run.root).code == 0
    assert not kept(run.root) and not caplog.text
    copies = [path.read_bytes() for path in (run.folder.state / "replaced").iterdir()]
    assert len(copies) <= len(RUN_FILES) and any(EDIT in copy for copy in copies)


def test_a_moved_folder_still_knows_its_files(run, tmp_path):
    assert command("export", run.root.rename(tmp_path / "moved")).code == 0
    assert not kept(tmp_path / "moved") and not (tmp_path / "moved/state/replaced").exists()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_nothing_is_written_through_a_link(run, tmp_path, link):
    mine = put(tmp_path / "mine.html")
    run.folder.report.unlink()
    link(run.folder.report, mine)
    assert command("report", run.root).code == 0
    assert mine.read_bytes() == EDIT and kept(run.root) == [EDIT]


def test_a_kill_between_the_record_and_the_file_raises_no_alarm(run, monkeypatch):
    files = run.folder.files
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        for data in (b"second", b"third"):
            with pytest.raises(KeyboardInterrupt):
                files.write(run.folder.report, data)
    files.write(run.folder.report, b"fourth")
    assert not kept(run.root)


def test_a_copy_that_the_user_went_on_with_is_not_replaced_either(tmp_path):
    write_output(put(tmp_path / "x.txt"), b"ours")
    put(*OutputFolder(tmp_path).files.copies(), b"more work")
    write_output(put(tmp_path / "x.txt"), b"ours")
    assert sorted(kept(tmp_path)) == [EDIT, b"more work"]


def test_only_another_fetch_replaces_what_was_fetched(run):
    files, answer = run.folder.files, run.folder.tex("p0")
    for data in (b"an earlier answer", EDIT):
        files.write(answer, data, fetched=True)
    assert not kept(run.root)
    assert command("export", run.root).code == 0 and kept(run.root) == [EDIT]


def test_appending_keeps_the_record_true(run):
    files, log = run.folder.files, run.folder.token_log
    before = log.read_bytes()
    files.append(log, b"one\n")
    files.append(log, b"two\n")
    assert log.read_bytes() == before + b"one\ntwo\n" and not files.is_foreign(log)


def test_export_to_replaces_its_own_copies_and_refuses_the_users(run, tmp_path):
    for _ in range(2):
        assert command("export", run.root, "--to", "sent").code == 0
    put(tmp_path / "sent/p0.tex")
    before = contents(tmp_path / "sent")
    done = command("export", run.root, "--to", "sent")
    assert done.code == 1 and "p0.tex" in done.err and contents(tmp_path / "sent") == before


@pytest.mark.parametrize(
    ("verb", "out", "name"),
    [
        ("logs", "mine/x.csv", "x.csv"),
        ("report", "mine/x.html", "x.html"),
        ("dataset", "mine", "dataset.json"),
    ],
)
def test_other_commands_keep_the_users_file_and_not_their_own(run, tmp_path, verb, out, name):
    put(tmp_path / "mine" / name)
    command(verb, run.root, "--out", out)
    run.call("a", "r2/solve")
    command(verb, run.root, "--out", out)
    assert kept(tmp_path / "mine") == [EDIT]


def test_only_files_that_a_kill_left_half_written_are_cleared_away(run):
    mine, ours = put(run.root / ".notes.partial"), put(run.root / ".p0.tex.123.partial")
    run.folder.remove_unrenamed()
    assert mine.exists() and not ours.exists()


@pytest.mark.parametrize(("old", "mask", "new"), [(0o600, 0o022, 0o600), (0o666, 0o027, 0o640)])
def test_a_replaced_file_is_no_more_open_than_before_or_than_the_umask(run, umask, old, mask, new):
    run.folder.report.chmod(old)
    umask(mask)
    assert command("report", run.root).code == 0
    assert run.folder.report.stat().st_mode & 0o777 == new


def test_only_the_container_opens_what_a_library_made_private(tmp_path, monkeypatch):
    inside, outside = put(tmp_path / "out/home/file"), put(tmp_path / "outside")
    (tmp_path / "out/link").symlink_to(outside)
    paths = {inside.parent: 0o700, inside: 0o600, outside: 0o600}
    for path, mode in paths.items():
        path.chmod(mode)
    share_in_container(tmp_path / "out")
    assert {path: path.stat().st_mode & 0o777 for path in paths} == paths
    monkeypatch.setenv(SHARED_VARIABLE, "1")
    share_in_container(tmp_path / "out")
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o755, 0o644, 0o600]


def test_an_agents_files_stay_open_to_their_owner_and_to_nobody_else(tmp_path):
    space = Workspace(tmp_path)
    locked = put(space.work / "notes")
    locked.chmod(0)
    space.restore_access()
    assert locked.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_contest_keeps_what_is_in_its_way_and_a_private_run_stays_private(tmp_path, umask):
    umask(0o077)
    problems, out = write_problems(tmp_path, "a"), tmp_path / "out"
    for name in ("a.pdf", "results.json", "drafts/a.tex"):
        put(out / name, name.encode())
    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        code, output = qedflow(
            tmp_path, "run", problems, "--out", out, "--contest", env=simulator.env | PLAIN
        )
    assert code == 0 and results(out)["a"]["answer"] == "accepted"
    assert sorted(kept(out)) == [b"a.pdf", b"drafts/a.tex", b"results.json"]
    assert all(copy.name in output for copy in OutputFolder(out).files.copies())
    assert [path for path in out.rglob("*") if path.stat().st_mode & 0o077] == []
