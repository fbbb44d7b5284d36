"""Starting work from the console: a new run, a stopped one, or a failed problem. It outlives the console."""

import asyncio
import base64
import binascii
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from qedflow.core.clock import SystemClock, wait_until
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen
from qedflow.core.journal.records import Phase
from qedflow.core.output.files import writing_to
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.json_problems import looks_like_json
from qedflow.core.problems.lean_problems import looks_like_lean
from qedflow.flows.backends.children import start_module
from qedflow.flows.console.actions import Fields, give, read_form
from qedflow.flows.console.pages import folder_of, render, run_of, runs_of
from qedflow.flows.console.runs import Runs, run_path
from qedflow.flows.run.request import RunRequest, carry_out
from qedflow.reports.page.overview import resume_command

_START_SECONDS = 60
_start_detached = partial(start_module, group=0)
_under_way: dict[OutputFolder, "asyncio.Task[None]"] = {}


class NewRun(Frozen):
    text: str = ""
    file_name: str = ""
    file: str = ""
    """In base64."""
    deadline: str = ""
    model: str = ""


def form(request: Request) -> Response:
    return render(request, "new.html.j2", root=runs_of(request).root, config=request.app.state.config)


async def start(request: Request) -> Response:
    fields, runs = await read_form(request, NewRun), runs_of(request)
    name, data = _input_of(fields)
    words = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(name).stem)[:40].strip("-") or "problem"
    moment = time.strftime("%Y-%m-%d-%H%MZ", time.gmtime())
    folder = OutputFolder(runs.root / f"{moment}-{words}-{secrets.token_hex(3)}")
    source = folder.root / "input" / name
    with writing_to(folder.root):
        source.parent.mkdir(parents=True)
        source.write_bytes(data)
    asked = RunRequest(
        out=str(folder.root),
        input=str(source),
        config=request.app.state.config,
        deadline=fields.deadline.strip() or None,
        model=fields.model.strip() or None,
    )
    if refusal := await _begin(runs, folder, asked, os.environ, folder.manifest.exists):
        if not folder.manifest.exists():  # The form still has what was typed.
            shutil.rmtree(folder.root, ignore_errors=True)
        raise InputError(refusal.replace(str(source), name))
    return JSONResponse({"go": run_path(folder.root.name) + "/" if folder.manifest.exists() else "/?all"})


def _input_of(fields: NewRun) -> tuple[str, bytes]:
    if bool(fields.text.strip()) == bool(fields.file_name):
        raise InputError("Paste a problem or choose a file: one of the two.")
    if not fields.file_name:
        suffix = "txt" if looks_like_json(fields.text) else "lean" if looks_like_lean(fields.text) else "tex"
        return f"problem.{suffix}", fields.text.encode()
    name = re.sub(r"[^\w.-]+", "-", fields.file_name.rpartition("/")[2])[-60:].lstrip(".-")
    try:
        return name or "problem.tex", base64.b64decode(fields.file, validate=True)
    except (binascii.Error, ValueError):
        raise InputError("The file did not arrive whole. Choose it again.") from None


async def resume(request: Request) -> Response:
    """As ``qedflow resume``, which also tries failed problems again."""
    fields, folder = await read_form(request, Fields), folder_of(request)
    view = await run_in_threadpool(run_of, request)
    if view.manifest.pooled:
        raise InputError("This run is on a work pool. To resume it, repeat qedflow pool run.")
    if view.manifest.address:
        raise InputError(f"This run is kept in S3. To resume it: {resume_command(view, time.time())}")
    if folder.run_lock().holder() is not None or folder in _under_way:
        raise InputError("The run is already going.")
    if fields.text.strip():
        await run_in_threadpool(give, folder, "extend", Fields(text=fields.text))
    elif time.time() >= view.manifest.deadline.work_ends_at:
        raise InputError("The deadline has passed. Say how much more time the run gets, such as 2h.")
    # The manifest names the run's own file.
    environ = {name: value for name, value in os.environ.items() if name != "QEDFLOW_CONFIG"}
    asked, before = RunRequest(out=str(folder.root)), _heartbeat(folder)
    if refusal := await _begin(
        runs_of(request), folder, asked, environ, lambda: _heartbeat(folder) != before
    ):
        raise InputError(refusal)
    return JSONResponse({"message": "The run is resumed. It goes on if you close the console."})


def _heartbeat(folder: OutputFolder) -> int:
    return folder.progress.stat().st_mtime_ns if folder.progress.exists() else 0


async def _begin(
    runs: Runs, folder: OutputFolder, asked: RunRequest, environ: Mapping[str, str], begun: Callable[[], bool]
) -> str | None:
    """Returns the error, if it ends with one before it has ``begun``. The overview shows a later one."""

    async def follow() -> None:
        try:
            if error := (await carry_out(asked, environ, _start_detached)).error:
                runs.refusals[folder] = error
        finally:
            del _under_way[folder]

    if folder in _under_way:
        return "The run is already going."
    runs.refusals.pop(folder, None)
    task = _under_way[folder] = asyncio.create_task(follow())
    await wait_until(SystemClock(), lambda: task.done() or begun(), every=0.1, timeout=_START_SECONDS)
    if task.done():
        task.result()
    return runs.refusals.get(folder)


async def retry(request: Request) -> Response:
    """A live run's supervisor starts it as it starts any other, so Prefect shows it."""
    if folder_of(request).run_lock().holder() is None:
        return await resume(request)
    fields, view = await read_form(request, Fields), await run_in_threadpool(run_of, request)
    problem, folder = view.problems.get(fields.stem or ""), view.folder
    if problem is None or problem.live or problem.phase is not Phase.FAILED:
        raise InputError("Only a problem that has failed can be tried again.")
    if problem.damage is not None:
        raise InputError(f"{problem.damage} Start it again with qedflow resume --restart.")
    if view.manifest.pooled:
        raise InputError("This run is on a work pool. Choose Retry in Prefect's UI.")
    asked = folder.retry_request(problem.stem)
    with writing_to(folder.root):
        asked.touch()

    def answered() -> bool:
        return not asked.exists() or folder.run_lock().holder() is None

    await wait_until(SystemClock(), answered, every=0.1, timeout=_START_SECONDS)
    if asked.exists():
        asked.unlink(missing_ok=True)
        raise InputError("The run has ended or does not answer, so nothing was started. Reload the page.")
    return JSONResponse({"message": "It is queued to be tried again. No finished call is repeated."})


ROUTES = [
    Route("/new", form),
    Route("/start", start, methods=["POST"]),
    Route("/r/{run}/resume", resume, methods=["POST"]),
    Route("/r/{run}/retry", retry, methods=["POST"]),
]
