import json
import signal
import socket
import time
from collections import Counter
from contextlib import closing
from copy import copy
from types import SimpleNamespace

import boto3
import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer
from moto_server import moto, s3_faults  # noqa: F401
from recorded import Recorded
from running import PLAIN, Command, assert_complete, qedflow, results, token_log, wait_for, write_problems
from simulation import Simulator

from qedflow.core.clock import Deadline
from qedflow.core.errors import InputError, JournalError
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Opening, Status
from qedflow.core.output.blank import blank_tex
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import ListedProblem, Manifest
from qedflow.core.problems.problem import Problem
from qedflow.flows.alerts.on_end import OnEnd, read_on_end
from qedflow.flows.problem.screening import OPENING
from qedflow.flows.run.mirroring import Mirroring, download_input, outlasting_outage
from qedflow.infra.s3.bucket import Bucket, S3Error, S3Location, S3OutageError
from qedflow.infra.s3.mirror import Mirror, fetch
from qedflow.infra.s3.segments import ForkError

pytestmark = pytest.mark.slow

OUT = "s3://proofs/runs/one"


@pytest.fixture
def bucket(moto, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    boto3.client("s3").create_bucket(Bucket="proofs")
    return Bucket(S3Location.parse(OUT))


@pytest.fixture
def simulator():
    with Simulator(latency=0.05, fates={"*": {"solved_in": 1}}) as simulator:
        yield simulator


def mirrored(bucket):
    entries = json.loads(bucket.get("results.json") or '{"problems": []}')["problems"]
    return {entry["id"]: entry["answer"] for entry in entries}


def machine(bucket, root):
    mirror = Mirror(copy(bucket), OutputFolder(root))
    mirror.pull()
    return mirror


def begin(mirror, at=1):
    opening = Opening(problem=Problem(id="p", latex="Prove it.", stem="p"), strategy="rlcr", at=at)
    Journal.create(mirror.folder.journal("p"), opening)


def add_row(mirror, at, path=None):
    with closing(Journal.open(path or mirror.folder.journal("p"))) as journal:
        journal.append([Status(at=at)], [f"text {at}"])


def rows(mirror, path="state/journals/p.db"):
    with closing(Journal.open(mirror.folder.root / path)) as journal:
        journal.verify()
        return journal.rows_after(0)


def manifest_with(stem):
    listed, deadline = [ListedProblem(id="p", stem=stem)], Deadline.starting(0, 3600, 60)
    manifest = Manifest(run_id="r", deadline=deadline, input="in", problems=listed, config="none")
    return manifest.model_dump_json().encode()


def watch_writes(mirror, monkeypatch):
    written = []
    for method in ("put", "put_if_absent"):
        real = getattr(mirror.bucket, method)
        monkeypatch.setattr(mirror.bucket, method, lambda *put, real=real: written.append(put) or real(*put))
    return written


def test_a_conditional_write_that_meets_another_is_tried_again(tmp_path, bucket, monkeypatch):
    tries, call, every = Counter(), BaseClient._make_api_call, 3

    def conflicting(client, operation, request):
        if "IfNoneMatch" in request:
            tries[request["Key"]] += 1
            if tries[request["Key"]] % every:
                error = {"Code": "ConditionalRequestConflict"}
                raise ClientError({"Error": error, "ResponseMetadata": {"HTTPStatusCode": 409}}, operation)
        return call(client, operation, request)

    monkeypatch.setattr(BaseClient, "_make_api_call", conflicting)
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
    first = machine(bucket, tmp_path / "first")
    begin(first)
    first.push()
    assert list(tries.values()) == [3, 3]  # The catalogue and a segment.
    assert rows(machine(bucket, tmp_path / "second")) == rows(first)
    assert bucket.put_if_absent("name", b"ours") and not bucket.put_if_absent("name", b"theirs")
    every = 1000
    with pytest.raises(S3OutageError, match="ConditionalRequestConflict"):
        bucket.put_if_absent("other", b"")


def test_a_killed_run_resumes_from_s3_into_an_empty_folder_and_restarts(tmp_path, bucket, simulator):
    simulator.add_fault("hang", problem="late", role="scope")
    bucket.put("problems.json", write_problems(tmp_path, "easy", "late").read_bytes())
    environment = simulator.env | PLAIN
    with Command(tmp_path, "run", f"{OUT}/problems.json", "--out", OUT, env=environment) as run:

        def both_are_mirrored():
            assert run.process.poll() is None, run.output
            logged = map(json.loads, (bucket.get("token_usage.jsonl") or b"").splitlines())
            reviewed = any((row["problem"], row["task"]) == ("late", "r1/review") for row in logged)
            return reviewed and mirrored(bucket).get("easy") == "accepted"

        wait_for(both_are_mirrored, "an answer in S3")
    assert list(tmp_path.glob("cache/qedflow/runs/proofs-*/easy.tex"))
    answer, deadline = bucket.get("easy.tex"), json.loads(bucket.get("state/run.json"))["deadline"]
    boto3.client("s3").put_bucket_versioning(Bucket="proofs", VersioningConfiguration={"Status": "Enabled"})
    simulator.clear_faults()

    code, output = qedflow(tmp_path, "resume", OUT, "--work", "second", env=environment)
    assert code == 0 and mirrored(bucket) == {"easy": "accepted", "late": "accepted"}, output
    assert json.loads(bucket.get("state/run.json"))["deadline"] == deadline
    versions = boto3.client("s3").list_object_versions(Bucket="proofs", Prefix="runs/one/easy.tex")
    assert len(versions["Versions"]) == 1 and bucket.get("easy.tex") == answer
    calls = Counter((row["problem"], row["task"]) for row in simulator.served())
    assert calls["easy", "r1/solve"] == calls["late", "r1/solve"] == calls["late", "r1/review"] == 1
    assert not [name for name in bucket.list() if name.endswith((".lock", ".db", "ballast"))]

    code, output = qedflow(tmp_path, "resume", OUT, "--work", "third", "--restart", "easy", env=environment)
    assert code == 0, output
    for folder in (tmp_path / "fetched", tmp_path / "second"):  # An empty folder, and one left behind.
        fetch(bucket.location, folder)
        assert_complete(folder)
        assert results(folder) == results(tmp_path / "third")
        assert (folder / "state/set-aside/001-easy/easy.tex").read_bytes() == answer
        for name in ("state/journals/easy.db", "state/set-aside/001-easy/easy.db"):
            assert rows(Mirror(bucket, OutputFolder(folder)), name) == rows(
                Mirror(bucket, OutputFolder(tmp_path / "third")), name
            )
    assert [(row["problem"], row["task"]) for row in token_log(folder)].count(("easy", "r1/solve")) == 2


def test_an_outage_is_told_once_and_caught_up_and_cannot_hold_up_a_stop(tmp_path, bucket, simulator):
    door = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)  # A second way in to the same objects.
    door.start()
    port, work = door.get_host_and_port()[1], tmp_path / "work"
    simulator.add_fault("hang", problem="stuck")
    environment = simulator.env | PLAIN | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    arguments = ("run", write_problems(tmp_path, "easy", "stuck"), "--out", OUT, "--work", work)
    with Command(tmp_path, *arguments, env=environment) as run:
        try:
            wait_for(lambda: (work / "results.json").exists(), "the blanks")
        finally:
            door.stop()
        wait_for(lambda: results(work)["easy"]["answer"] == "accepted", "an answer during the outage")
        wait_for(lambda: "will catch up" in " ".join(run.output.split()), "the notice")
        assert mirrored(bucket).get("easy") != "accepted"
        door = ThreadedMotoServer("127.0.0.1", port=port, verbose=False)
        door.start()
        try:
            wait_for(lambda: "has caught up" in " ".join(run.output.split()), "the upload")
        finally:
            door.stop()
        assert bucket.get("easy.tex") == (work / "easy.tex").read_bytes()
        assert " ".join(run.output.split()).count("will catch up") == 1
        with socket.create_server(("127.0.0.1", port)):  # It takes requests, and never answers.
            run.process.send_signal(signal.SIGTERM)
            assert run.finish(seconds=25) == 143
    assert "The last upload failed" in run.output


def test_a_mirror_that_cannot_be_read_starts_nothing(tmp_path, bucket):
    code, output = qedflow(tmp_path, "run", write_problems(tmp_path, "p"), "--out", "s3://absent/run")
    assert code == 2 and "no such bucket" in output and "Nothing was started" in output
    assert not list(tmp_path.rglob("p.tex"))


def test_only_new_rows_are_sent_and_before_the_answer(tmp_path, bucket, monkeypatch):
    first = machine(bucket, tmp_path / "first")
    begin(first)
    Journal.create(first.folder.screening, OPENING)
    add_row(first, 2, first.folder.screening)
    first.push()
    written = watch_writes(first, monkeypatch)
    add_row(first, 3)
    for name in ("results.json", "p.tex", ".env", "state/broker.db", "state/run.lock"):
        (first.folder.root / name).write_text("new")
    first.push()
    first.push()
    assert [name.rpartition("/")[2] for name, _ in written] == ["000000000002.json", "p.tex", "results.json"]
    assert len(json.loads(written[0][1])) == 2
    second = machine(bucket, tmp_path / "second")
    assert rows(second) == rows(first)
    assert rows(second, "state/screening.db") == rows(first, "state/screening.db")


def test_a_second_writer_is_refused_and_its_answer_stays_out(tmp_path, bucket):
    first = machine(bucket, tmp_path / "first")
    stranger = machine(bucket, tmp_path / "stranger")
    begin(first)
    first.push()
    second = machine(bucket, tmp_path / "second")
    add_row(first, 2)
    first.push()
    add_row(second, 3)
    begin(stranger, at=4)
    for loser in (second, stranger):
        loser.folder.tex("p").write_text("A proof from other rows.")
        with pytest.raises(ForkError):
            loser.push()
        with pytest.raises(ForkError):
            machine(bucket, loser.folder.root)
    assert bucket.get("p.tex") is None
    assert rows(machine(bucket, tmp_path / "third")) == rows(first)


def test_a_write_whose_reply_was_lost_is_not_taken_for_another_writer(tmp_path, bucket, monkeypatch):
    first = machine(bucket, tmp_path / "first")
    begin(first)
    real = first.bucket.put_if_absent

    def losing_the_reply(name, data):
        if real(name, data):
            raise S3Error("No reply.")
        return False

    monkeypatch.setattr(first.bucket, "put_if_absent", losing_the_reply)
    for at in (2, 3):
        add_row(first, at)
        with pytest.raises(S3Error):
            first.push()
    with pytest.raises(S3Error):  # The catalogue's.
        first.push()
    first.push()
    assert rows(machine(bucket, tmp_path / "second")) == rows(first)


def test_unsent_work_is_kept_but_a_local_blank_gives_way(tmp_path, bucket):
    first = machine(bucket, tmp_path / "first")
    begin(first)
    answer = first.folder.tex("p")
    answer.write_text("A proof.")
    first.push()
    add_row(first, 2)
    answer.write_text(blank_tex("p"))
    machine(bucket, first.folder.root)
    assert answer.read_text() == "A proof."
    answer.write_text("A better proof.")
    machine(bucket, first.folder.root).push()
    assert bucket.get("p.tex") == b"A better proof."


def test_the_later_record_of_on_end_wins_wherever_it_is(tmp_path, bucket):
    here, there = machine(bucket, tmp_path / "here"), tmp_path / "there"
    begin(here)
    started = OnEnd(command=["true"], timeout=1, calls=1)
    started.save(here.folder.on_end)
    here.push()
    assert not read_on_end(machine(bucket, there).folder.on_end).finished
    started.model_copy(update={"finished": True}).save(here.folder.on_end)
    machine(bucket, tmp_path / "here").push()
    assert (
        read_on_end(here.folder.on_end).finished
        and read_on_end(machine(bucket, there).folder.on_end).finished
    )


def test_a_lost_segment_is_reported_not_built_on(tmp_path, bucket):
    first = machine(bucket, tmp_path / "first")
    begin(first)
    for at in (2, 3, 4):
        add_row(first, at)
        first.push()
    bucket.delete(bucket.list("state/mirror/rows/")[1])
    with pytest.raises(JournalError, match="lacks a segment"):
        machine(bucket, tmp_path / "second")
    bucket.put("state/run.json", manifest_with(stem="p"))
    second = Mirror(bucket, OutputFolder(tmp_path / "second"))
    second.pull(restart=["p"])
    begin(second, at=5)
    second.push()
    assert rows(machine(bucket, tmp_path / "third")) == rows(second)


def test_a_restore_keeps_a_local_edit_and_the_copy_reaches_s3(tmp_path, bucket):
    first = machine(bucket, tmp_path / "first")
    begin(first)
    first.folder.tex("p").write_text("A proof.")
    first.push()
    answer = machine(bucket, tmp_path / "second").folder.tex("p")
    answer.write_text("My edit.")
    machine(bucket, tmp_path / "second").push()
    assert answer.read_text() == "A proof."
    assert [bucket.get(name) for name in bucket.list("kept/")] == [b"My edit."]


def test_names_from_s3_stay_in_the_folder(tmp_path, bucket):
    for name in (
        "../out.tex",
        "drafts/../../out.tex",
        "state/set-aside/../out.tex",
        "state/run.lock",
        "a.tex",
    ):
        bucket.put(name, b"text")
    root = tmp_path / "deep" / "folder"
    machine(bucket, root)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [root / "a.tex"]
    assert [path.name for path in download_input(OUT, OutputFolder(root)).rglob("*")] == ["a.tex"]
    bucket.put("state/mirror/catalogue/000001", b'{"../out.db": "abc"}')
    with pytest.raises(JournalError, match="damaged"):
        machine(bucket, root)
    bucket.put("state/run.json", manifest_with(stem="out").replace(b'"out"', b'"../out"'))
    with pytest.raises(InputError, match="damaged"):
        machine(bucket, root)


def test_only_a_contest_waits_for_s3_at_its_start(tmp_path, bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
            down = Bucket(bucket.location)
        monkeypatch.setattr("time.sleep", lambda _: None)
        with pytest.raises(S3Error, match="does not answer"):
            outlasting_outage(down.list, contest=False)
        bucket.put("a", b"")
        tries = iter([down, down, bucket])
        assert outlasting_outage(lambda: next(tries).list(), contest=True) == ["a"]


def test_the_last_upload_is_given_up_before_the_deadline(tmp_path, bucket, s3_faults, monkeypatch):  # noqa: F811
    monkeypatch.setattr("qedflow.flows.run.mirroring.LAST_UPLOAD_SECONDS", 86400)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    mirroring = Mirroring(OUT, tmp_path / "work")
    begin(mirroring)
    s3_faults.stalled = "/"
    mirroring.start()
    assert not mirroring.finish(None, Deadline.starting(time.time(), 2))
    for left in (3, 10, 300):
        assert left / 2 <= Deadline.starting(0, 3600).time_to_upload(3600 - left) < left


def test_a_folder_is_marked_as_uploaded_only_while_s3_holds_it_all(tmp_path, bucket, s3_faults, monkeypatch):  # noqa: F811
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    folder = Recorded(tmp_path / "work", "p").folder
    for is_down, seconds in ((False, 3600), (True, 1)):
        mirroring = Mirroring(OUT, folder.root)
        mirroring.pull((), must_exist=False, contest=False)
        assert not folder.uploaded.exists()
        folder.tex("p0").write_text(str(seconds))
        s3_faults.down = is_down
        mirroring.start()
        mirroring.finish(None, Deadline.starting(time.time(), seconds))
        assert folder.uploaded.exists() != is_down
    s3_faults.down = False
    mirroring._thread.join()


def test_an_empty_address_is_named(tmp_path, bucket):
    with pytest.raises(InputError, match="holds no run"):
        fetch(bucket.location, tmp_path / "folder")
    with pytest.raises(InputError, match="nothing at s3://proofs/runs/one"):
        download_input(OUT, OutputFolder(tmp_path))
    with pytest.raises(InputError, match="not an S3 address"):
        S3Location.parse("s3:/proofs")
