"""How long each page of the console takes to open, and whether an open console slows a run.

The pages are those of synthetic journals of 10,000 calls, in Chromium. The run's model is simulated.

python benchmarks/console.py DIR
"""

import argparse
import math
import random
import re
import resource
import secrets
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import report
from rig import ENVIRONMENT, LIGHT_GATE, QEDFLOW, Table, new_folder, prepare, results, served, simulator

from qedflow.core.chat import Message, Outcome, Usage
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal, message_text
from qedflow.core.journal.records import Attempt, AttemptStart
from qedflow.core.output.folder import OutputFolder
from qedflow.core.search.drafts import Draft
from qedflow.flows.console.access import SECRET_HEADER
from qedflow.flows.console.app import PARTS
from qedflow.reports.data.summary_files import SummaryWriter
from qedflow.reports.data.view import RunView

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from browser import chromium_page

MOST_SECONDS, MOST_STATUS_SECONDS, MOST_SLOWDOWN = 1.0, 0.5, 0.10
SECRET = secrets.token_hex(16)
LARGEST = "synthetic-1"
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
LINKS = """[...document.querySelectorAll("a[href], image[href]")]
    .map(it => new URL(it.getAttribute("href"), location).href)"""
ROUTES = [route for part in PARTS for route in part.ROUTES if "GET" in route.methods]
NOT_PAGES = ("/version", "/prefect", "/pdf", "/tex")


def add_real_sizes(folder):
    """To the largest problem: a manuscript that TeX can set, and a last call with a long conversation."""
    rng, at = random.Random(1), report.START + report.DAY - 700
    body = "\n\n".join(report.prose(rng, 480) for _ in range(60))
    body += secrets.token_hex(4)  # Pages that an earlier benchmark drew would make it look quick.
    tex = f"\\documentclass{{article}}\n\\begin{{document}}\n{body}\n\\end{{document}}\n"
    prompt = [message_text(Message(role="user", content=report.prose(rng, 30_000))) for _ in range(10)]
    reply = Message(role="assistant", content=report.prose(rng, 10_000), reasoning=report.prose(rng, 200_000))
    call = {"key": "last@0001", "task": "last", "number": 1, "role": "solve", "model": "synthetic"}
    call |= {"endpoint_name": "default", "replica": "none", "at": at}
    rows = [
        AttemptStart(max_tokens=1, prompt=[sha256(text) for text in prompt], **call),
        Attempt(
            started_at=at, outcome=Outcome.OK, reply=sha256(message_text(reply)), simulated=True,
            usage=Usage(input_tokens=100_000, output_tokens=70_000), usd=1.0, **call,
        ),
        Draft(key="last/compile", step="compile", at=at, sha256=sha256(tex), compiles=True, pages=9),
    ]  # fmt: skip
    with closing(Journal.open(folder.journal(LARGEST))) as journal:
        journal.append(rows, [tex, *prompt, message_text(reply)])
    return sha256(tex)


@contextmanager
def with_console(folder, *arguments):
    """The command's process, and the console's address, which is the first that it prints."""
    command, printed = [*QEDFLOW, *arguments], folder / "terminal.txt"
    environment = ENVIRONMENT | {"QEDFLOW_PASSWORD": SECRET, "XDG_STATE_HOME": str(folder / "private")}
    with (
        printed.open("wb") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)\D", printed.read_text())):
                if process.poll() is not None:
                    sys.exit(f"No console started; see {printed}.")
                time.sleep(0.02)
            yield process, found[1]
        finally:
            process.terminate()


def log_in(page, url):
    if not page.request.post(f"{url}/enter", headers={SECRET_HEADER: SECRET}).ok:
        sys.exit("The console refused its password.")


def opening(page, address):
    """Seconds from asking for it to its first frame after loading. An error's page never opened."""
    page.goto("about:blank")
    if not (response := page.goto(address)).ok:
        print(f"{address} answered {response.status}.")
        return math.inf
    return page.evaluate(PAINTED) / 1000


def first_picture(page):
    """Seconds from asking for the open manuscript to the first frame with a page of it."""
    page.wait_for_selector(".sheet image", state="attached")
    page.evaluate("document.querySelector('.sheet image').decode()")
    return page.evaluate(PAINTED) / 1000


def route_of(address):
    return next((it.path for it in ROUTES if it.path_regex.match(urlsplit(address).path)), None)


def status_seconds(folder):
    """The medians of five runs of the command, on the clock and on the processor."""
    taken = []
    for _ in range(5):
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [*QEDFLOW, "status", "synthetic"], cwd=folder, env=ENVIRONMENT, capture_output=True, check=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        taken.append((time.perf_counter() - began, used))
    return tuple(map(statistics.median, zip(*taken, strict=True)))


def measure_without_summaries(page, folder, table):
    """As in an earlier release's folder. It comes last, so the browser's own start counts against them."""
    figure, seconds = "{:.2f} s ({:.2f} s of processor time)", status_seconds(folder)
    table.row("qedflow status", figure.format(*seconds), seconds[0] <= MOST_STATUS_SECONDS)
    for path in (folder / "synthetic").rglob("*.summary"):
        path.unlink()
    table.row("  without summaries", figure.format(*status_seconds(folder)))
    with with_console(folder, "ui", "synthetic", "--port", "0") as (_, url):
        log_in(page, url)
        table.row("The first overview, without summaries", f"{opening(page, f'{url}/r/synthetic/'):.2f} s")


def measure_pages(page, folder, table):
    """The dearest pages by name, and then one of every other kind that they lead to."""
    output = OutputFolder(folder / "synthetic")
    report.write_run(output)
    manuscript = add_real_sizes(output)
    view = RunView(output)
    SummaryWriter(output, view.settings).write_idle(view)  # As at the end of a run.
    began = time.perf_counter()
    with with_console(folder, "ui", "synthetic", "--port", "0") as (_, url):
        log_in(page, url)
        table.row("qedflow ui, until it answers", f"{time.perf_counter() - began:.2f} s")
        named = ["", f"p/{LARGEST}/", f"p/{LARGEST}/draft/{manuscript}", f"p/{LARGEST}/history", "calls"]
        named += [f"p/{LARGEST}/changes"]
        named += ["calls?sort=-cost&page=100", "calls?task=referee", f"calls/{LARGEST}?key=last@0001"]
        waiting = deque(f"{url}/r/synthetic/{name}" for name in named)
        seen = {*map(route_of, waiting), None, *(it.path for it in ROUTES if it.path.endswith(NOT_PAGES))}
        while waiting:
            address = waiting.popleft()
            first = opening(page, address)
            pictured = first_picture(page) if address.endswith(manuscript) else None
            later = [opening(page, address) for _ in range(2)]
            name = re.sub(r"([0-9a-f]{6})[0-9a-f]{58}", r"\1", address.removeprefix(url))
            figure = f"{first:.2f} s first, then {statistics.mean(later):.2f} s"
            table.row(name, figure, max(first, *later) <= MOST_SECONDS)
            if pictured is not None:
                table.row("  its first picture, with TeX's time", f"{pictured:.2f} s")
            for link in page.evaluate(LINKS):
                if link.startswith(url) and (kind := route_of(link)) not in seen:
                    seen.add(kind)
                    waiting.append(link)
        for route in ROUTES:
            if route.path not in seen:
                table.row(route.path, "not timed, since no page links to it")


def one_run(page, folder, rounds, watched):
    """Seconds from its first call to the end of its last, and how often the open pages were updated."""
    with simulator("--latency", 0.5, "--draft-size", 20_000, "--fate", f"*,solved_in={rounds}") as model:
        prepare(folder, model, 2, f"prefect.enabled = false\n{LIGHT_GATE}")
        tabs, updates = [], []
        with with_console(folder, "run", "problems.json", "--out", "out", "--strategy", "rlcr") as (run, url):
            while not served(model)["requests"] and run.poll() is None:
                time.sleep(0.1)
            if watched:
                log_in(page, url)
                for tab, address in zip((page, *page.context.pages[1:]), ("", "calls"), strict=True):
                    tab.goto(f"{url}/r/out/{address}")
                    tab.evaluate("document.addEventListener('updated', () => window.n = (window.n ?? 0) + 1)")
                    tabs.append(tab)
            run.wait()
        for tab in tabs:
            updates.append(tab.evaluate("window.n ?? 0"))
            tab.goto("about:blank")
        calls = served(model)["requests"]
    if run.returncode != 0 or {entry["answer"] for entry in results(folder)} != {"accepted"}:
        sys.exit(f"The run failed; see {folder / 'terminal.txt'}.")
    if not all(updates):
        sys.exit("An open page was never updated, so the figure would be too good. Use more --rounds.")
    return max(call["ended_at"] for call in calls) - calls[0]["started_at"], sum(updates)


def measure_slowdown(page, folder, rounds, table):
    """Without Prefect, whose start would take most of the time. The order cancels a steady drift."""
    page.context.new_page()
    page.goto("about:blank")
    seconds, updates = {False: [], True: []}, 0
    for number, watched in enumerate((False, True, True, False), 1):
        taken, updated = one_run(page, folder / f"run-{number}", rounds, watched)
        seconds[watched].append(taken)
        updates += updated
    alone, beside = (" and ".join(f"{taken:.1f} s" for taken in seconds[it]) for it in (False, True))
    table.row("A simulated run, with no page open", alone)
    table.row("  with the overview and the calls open", f"{beside}; the pages were updated {updates} times")
    slowdown = sum(seconds[True]) / sum(seconds[False]) - 1
    table.row("  longer by", f"{slowdown:+.1%} (at most {MOST_SLOWDOWN:.0%})", slowdown <= MOST_SLOWDOWN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument("--calls", type=int, default=10_000, help="in the synthetic journals, roughly")
    parser.add_argument("--rounds", type=int, default=4, help="of each simulated problem; 0 skips the runs")
    arguments = parser.parse_args()
    folder, table = new_folder(parser, arguments.folder), Table()
    report.DRAFTS = [max(2, round(drafts * arguments.calls / 10_000)) for drafts in report.DRAFTS]
    with chromium_page() as first:
        page = first.context.browser.new_context().new_page()  # The first's context allows no second tab.
        measure_pages(page, folder, table)
        measure_without_summaries(page, folder, table)
        if arguments.rounds:
            measure_slowdown(page, folder, arguments.rounds, table)
    return table.exit_code()


if __name__ == "__main__":
    sys.exit(main())
