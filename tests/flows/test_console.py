"""The console's door, its overview, and acting from it."""

import base64
import html
import json
import shlex

import httpx
import pytest
from console import NARROW, SECRET, served
from running import PLAIN, Command, results, wait_for, write_problems
from simulation import Simulator
from stopped_run import Stopped
from written_run import MARKUP, Run

from qedflow.core.clock import Deadline
from qedflow.core.journal.records import Status
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import find_console
from qedflow.core.output.results import Entry
from qedflow.core.search.drafts import Written
from qedflow.flows.console.access import SECRET_HEADER
from qedflow.reports.page.overview import title_of, trust_in

QUESTION = Written(key="w", reply="r", question=f"Is 0 natural? {MARKUP}", reading="It is not.")


@pytest.fixture
def run(tmp_path):
    return Stopped(tmp_path / "my out")


@pytest.fixture
def console(run):
    with served(run.root) as console:
        yield console


def client_of(login):
    return httpx.Client(base_url=login.url, headers={SECRET_HEADER: login.password}, timeout=90)


def steer(console, verb, **fields):
    return console.post(f"/r/my%20out/steer/{verb}", json=fields)


def test_reading_takes_a_login_and_acting_takes_the_secret_from_this_site(run, console):
    page, pause = "/r/my%20out/", "/r/my%20out/steer/pause"
    with httpx.Client(base_url=console.url) as stranger:
        refused = stranger.get(page)
        assert refused.status_code == 401 and "accepted" not in refused.text
        assert stranger.post("/enter", headers={SECRET_HEADER: "wrong"}).status_code == 401
        cookie = stranger.post("/enter", headers={SECRET_HEADER: SECRET}).headers["set-cookie"]
        assert SECRET not in cookie and "HttpOnly" in cookie and "SameSite=strict" in cookie
        assert stranger.get(page).status_code == 200
        assert stranger.post(pause, json={}).status_code == 401
    assert console.get(page, headers={"host": "elsewhere.example"}).status_code == 403
    assert console.post(pause, json={}, headers={"origin": "http://elsewhere.example"}).status_code == 403
    assert console.get(pause).status_code == 405
    assert console.get("/r/%2E%2E/").status_code == console.get(page + "p/none/").status_code == 404
    assert not run.view.instructions


def test_an_interrupted_run_says_so_with_its_command_here_and_in_the_report(run, console):
    run.append("open", Status(), QUESTION)
    run.change(deadline=Deadline.starting(0, 60))
    command = shlex.join(["qedflow", "resume", str(run.root), "--extend", "2h"])
    assert run.steer("set", "--problem", "open", "--priority", "1")  # It writes the report.
    overview = console.get("/").text
    for page in (overview, console.get("/r/my%20out/p/p1/").text, run.folder.report.read_text()):
        assert "This run was interrupted" in page and command in html.unescape(page)
        assert "Not started" not in page and ">running<" not in page and MARKUP not in page
    assert overview.index("Is 0 natural?") < overview.index('id="rows"')
    assert "deadline has passed" in console.post("/r/my%20out/resume", json={}).text


def test_a_folder_of_runs_lists_them_and_names_one_that_cannot_be_read(tmp_path):
    run = Run(tmp_path, MARKUP)
    run.draft("r1", "It is so.")
    run.ship("It is so.")
    (tmp_path / "torn" / "state").mkdir(parents=True)
    (tmp_path / "torn" / "state" / "run.json").write_text("{")
    with served(tmp_path) as console:
        listing = console.get("/").text
        assert 'href="/r/out/"' in listing and "torn/state/run.json is damaged" in listing
        assert "is damaged" in console.get("/r/torn/").text
        for page in (console.get("/r/out/"), console.get("/r/out/p/p/")):
            assert "can miss a flaw" in page.text and "<img src=x" not in page.text


@pytest.mark.parametrize(
    ("latex", "title"),
    [
        (r"\title{On $K_{4}$-free graphs}\begin{document}Prove it.", "On $K_{4}$-free graphs"),
        ("\\newcommand{\\R}{x}\n% A note.\n\\begin{problem}Is \\emph{it} so?\\end{problem}", "Is it so?"),
        (r"\begin{Ques}{\bf Problem:} Solve \begin{align}x = 1\end{align}", "Solve …"),
        (r"\begin{problem}[Cycles] Show it.", "Cycles"),
        (r"\theoremstyle{plain}\newtheorem{lemma}[thm]{Lemma}\begin{lemma}[Cycles] Show it.", "Cycles"),
        (r"\begin{filecontents*}{my.sty}\ProvidesPackage{my}\end{filecontents*}\usepackage{my} So?", "So?"),
        (r"Use this. \begin{lemma}[Zorn] It holds.", r"Use this. [Zorn] It holds."),
        ("Show that $" + "x + " * 60 + "y$ is odd.", "Show that …"),
        (r"\title{Maps on $(0,1]$ are bounded} Prove it.", "Maps on $(0,1]$ are bounded"),
    ],
)
def test_a_problem_goes_by_its_title_or_first_words(latex, title):
    assert title_of(latex) == title


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"answer": "draft"}, "Do not rely on it"),
        ({"simulated": True}, "Do not rely on it"),
        ({"own_family_only": True}, "only the family of models that wrote it"),
        ({"answer": "partial", "outcome": "conditional", "conditions": ["RH"]}, "only under 1 condition"),
        ({"unchecked": ["Step 2."]}, "could not be checked"),
    ],
)
def test_trust_names_what_weakens_an_answer(fields, words):
    plain = {
        "id": "p",
        "file": "p.tex",
        "sha256": "s",
        "pages": 1,
        "state": "finished",
        "reason": "",
        "answer": "accepted",
    }
    assert words in trust_in(Entry(**plain | fields)) and words not in trust_in(Entry(**plain))


def test_each_instruction_reaches_the_run_and_a_bad_one_is_refused_with_its_cause(run, console):
    run.append("open", QUESTION)
    for verb, fields, cause in [
        ("hint", {"stem": "p1", "text": " "}, "hint is empty"),
        ("hint", {"stem": "p9", "text": "Try it."}, "no problem 'p9'"),
        ("hint", {"text": 3}, "cannot be read"),
        ("budget", {"stem": "p1", "text": "1,5"}, "not an amount"),
        ("extend", {"text": "24"}, "not a duration"),
        ("reject", {"stem": "p0", "text": "Wrong.", "proof": "older"}, "Another proof"),
    ]:
        refused = steer(console, verb, **fields)
        assert refused.status_code == 400 and cause in refused.text
    assert not run.view.instructions
    ends_at = run.view.manifest.deadline.ends_at
    for verb, fields in [
        ("answer", {"stem": "p1", "question": "q1", "text": "Yes."}),
        ("budget", {"stem": "p1", "text": "tokens=2M"}),
        ("extend", {"text": "1h"}),
        ("pause", {}),
        ("continue", {"stem": "p1"}),
        ("reject", {"stem": "p0", "text": "Step 2 divides by zero."}),
    ]:
        assert "Instruction" in steer(console, verb, **fields).json()["message"]
    opened, done = run.state("open"), run.state("done")
    assert opened.questions[0].answer and opened.budget.tokens == 2_000_000 and not opened.paused
    assert done.paused and done.accepted is None and run.view.manifest.deadline.ends_at == ends_at + 3600
    assert "0 of 2 problems accepted" in console.get("/").text


@pytest.mark.slow
def test_a_page_follows_the_run_and_keeps_the_readers_place(run, console):
    with console.page("/r/my%20out/p/p1/", viewport=NARROW | {"height": 400}) as page:
        assert SECRET not in page.url
        page.click("#budgeting summary")
        page.fill("#hint textarea", "Try induction")
        box = page.locator("#hint textarea")
        top = box.bounding_box()["y"]
        run.append("open", QUESTION)
        page.wait_for_selector("#question-p1-q1")
        assert abs(box.bounding_box()["y"] - top) < 2
        assert page.evaluate("[budgeting.open, window.ran, document.documentElement.scrollWidth]") == [
            True, None, 390,
        ]  # fmt: skip
        page.keyboard.type(" on n.")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.wait_for_selector("#hint output.good")
        assert [told.text for told in run.state("open").instructions] == ["Try induction on n."]
        page.fill("#budget input[name=text]", "lots")
        page.keyboard.press("Enter")
        assert "not an amount" in page.inner_text("#budget output.fault")
        assert page.input_value("#budget input[name=text]") == "lots"
        page.goto(console.url)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.fill("#answer-p1-q1 textarea", "Yes.")
        page.click("#answer-p1-q1 button")
        page.wait_for_selector("#receipt:has-text('(answer) has taken effect')")
        assert not page.locator("#question-p1-q1").count()
        page.click("text=New run")
        page.fill("#start textarea", "Show it.")
        page.set_input_files(
            "#start [type=file]", {"name": "a.tex", "mimeType": "text/plain", "buffer": b"Or."}
        )
        with page.expect_request("**/start") as sent:
            page.click("#start button")
        assert base64.b64decode(sent.value.post_data_json["file"]) == b"Or."
        assert "one of the two" in page.inner_text("#start output.fault")


@pytest.mark.slow
def test_ui_starts_a_run_from_an_upload_and_keeps_its_secret_out_of_its_output(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    with (
        Simulator(fates={"*": {"solved_in": 1}}) as simulator,
        Command(tmp_path, "ui", runs, "--port", "0", env=simulator.env | PLAIN) as ui,
    ):
        login = wait_for(lambda: find_console(OutputFolder(runs)), "the console", 60)
        with client_of(login) as client:
            refused = client.post("/start", json={"text": "Show that $1 < 2$.", "deadline": "24"})
            assert refused.status_code == 400 and "24" in refused.text and not list(runs.iterdir())
            data = json.dumps([{"id": "a", "latex": "Prove it."}]).encode()
            upload = {"file_name": "../my set.json", "file": base64.b64encode(data).decode()}
            address = client.post("/start", json=upload).json()["go"]
            assert client.get(address).status_code == 200
        ui.press_ctrl_c()
        assert ui.finish() == 0 and login.url in ui.output and login.password not in ui.output
        assert not login.page.exists()
        (out,) = runs.iterdir()
        wait_for(lambda: results(out)["a"]["answer"] == "accepted", "the run, which outlives the console", 90)


@pytest.mark.slow
@pytest.mark.long
def test_a_run_starts_its_console_first_and_is_retried_and_resumed_from_one(tmp_path, monkeypatch):
    out, on = tmp_path / "out", {"QEDFLOW_CONSOLE__ENABLED": "true", "QEDFLOW_CONSOLE__PORT": "0"}
    with Simulator(fates={"*": {"solved_in": 1}}) as simulator:
        simulator.add_fault("rejected", problem="a")
        simulator.add_fault("hang", problem="b")
        arguments = ("run", write_problems(tmp_path, "a", "b"), "--out", out)
        with Command(tmp_path, *arguments, env=simulator.env | PLAIN | on) as run:
            login = wait_for(lambda: find_console(OutputFolder(out)), "the console", 60)
            wait_for(lambda: results(out)["a"]["state"] == "failed", "the failure", 60)
            simulator.clear_faults()
            with client_of(login) as client:
                assert 'id="retry-a"' in client.get("/r/out/").text
                assert client.post("/r/out/retry", json={"stem": "b"}).status_code == 400
                assert client.post("/r/out/retry", json={"stem": "a"}).status_code == 200
            wait_for(lambda: results(out)["a"]["answer"] == "accepted", "the retry", 60)
            run.press_ctrl_c()
            assert run.finish() == 130 and run.leaves_nothing_behind()
        assert run.output.startswith(f"Console: {login.url}\n") and f"qedflow ui {out}" in run.output
        assert not [path for path in tmp_path.rglob("*") if login.password in _text_of(path)]
        for name, value in simulator.env.items():
            monkeypatch.setenv(name, value)
        with served(out) as console:
            assert "resumed" in console.post("/r/out/resume", json={}).text
            wait_for(lambda: "2 of 2 problems accepted<" in console.get("/").text, "the resumed run", 60)


def _text_of(path):
    return path.read_text(errors="replace") if path.is_file() else ""
