"""The check of computations: run a manuscript's scripts again, and compare their output with its text."""

from functools import partial

from qedflow.core.gate.checks import Check, Verdict
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.ledger import identified
from qedflow.core.gate.scripts import (
    FAILED_SCRIPT,
    LEFT_OUT,
    MOST_SCRIPTS,
    Ending,
    Rerun,
    ScriptRun,
    carried_files,
    digest,
    is_named,
    is_plain,
    mentions,
    shipped_files,
    system_of,
)
from qedflow.core.gate.terms import GateTerms, Occasion
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.reading import judge
from qedflow.tasks.computing import execute, long_job, short_job
from qedflow.tasks.conversation import latest_rerun
from qedflow.tasks.desk import Desk, all_of, step
from qedflow.tasks.replies import read_report

_LAST_WORDS = 600


@step("run scripts")
async def rerun(desk: Desk, key: str, draft: Draft, terms: GateTerms) -> Rerun:
    """Each in a new folder that has only the manuscript's own files. The gate runs the same bytes once."""
    tex = desk.journal.text(draft.sha256)
    if (earlier := latest_rerun(desk, tex)) is not None and not earlier.unfinished:
        return earlier
    files = carried_files(tex)
    scripts = [name for name in files if system_of(name)]
    runs = await all_of(_run(desk, name, shipped_files(tex)) for name in scripts[:MOST_SCRIPTS])
    runs += [_not_run(name, f"Only {MOST_SCRIPTS} scripts are run.") for name in scripts[MOST_SCRIPTS:]]
    return Rerun(files=digest(files), runs=tuple(runs))


async def _run(desk: Desk, name: str, files: dict[str, str]) -> ScriptRun:
    if not is_plain(name) or name not in files:
        return _not_run(name, "Give it a name of letters, digits, hyphens and underscores.")
    for other, body in files.items():
        if body.strip() == LEFT_OUT and (other == name or mentions(files[name], other)):
            return _not_run(name, f"{other} is too large, or is not plain text.")
    folder = name[: name.rfind("/") + 1]
    beside = {it.removeprefix(folder): body.encode() for it, body in files.items() if it.startswith(folder)}
    run = partial(execute, desk, system_of(name) or "", files[name])
    # Most scripts take seconds, and must not wait for hours behind the workers' long jobs.
    if (ran := await run(short_job(desk, beside))).out_of_time:
        ran = await run(long_job(desk, beside, name))
    ending = Ending.NOT_RUN if ran.undecided else Ending.FAILED if ran.fault else Ending.FINISHED
    return ScriptRun(name=name, ending=ending, output=ran.output, fault=ran.fault)


def _not_run(name: str, why: str) -> ScriptRun:
    return ScriptRun(name=name, ending=Ending.NOT_RUN, fault=why)


@step("computation check")
async def check_computations(desk: Desk, key: str, draft: Draft, terms: GateTerms, ran: Rerun) -> Check:
    """No model is asked while a script that the proof needs has not finished.

    A worker's scripts are all needed. A paper may come with others, such as those that draw its figures.
    """
    tex = desk.journal.text(draft.sha256)
    needed = [run for run in ran.unfinished if terms.occasion is Occasion.RUN or is_named(tex, run.name)]
    not_run = tuple(map(str, ran.unfinished))
    if not needed:
        check = await judge(desk, key, "computation", draft, read_report)
        return check.model_copy(update={"unfinished_scripts": not_run})
    failed = any(run.ending is Ending.FAILED for run in needed)
    return Check(
        sha256=draft.sha256,
        role="computation",
        verdict=Verdict.HAS_ERRORS if failed else Verdict.COULD_NOT_TELL,
        findings=identified([_finding(run) for run in needed], key, ""),
        unfinished_scripts=not_run,
    )


def _finding(run: ScriptRun) -> Finding:
    failed = run.ending is Ending.FAILED
    printed = f" It ended with: {run.output.strip()[-_LAST_WORDS:]}" if run.output.strip() else ""
    return Finding(
        kind=FAILED_SCRIPT if failed else "unchecked_script",
        severity=Severity.MAJOR if failed else Severity.MINOR,
        location=run.name,
        message=f"{run}{printed}",
    )
