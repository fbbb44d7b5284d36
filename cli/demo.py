"""``qedflow demo``: a short run on a model that the user agrees to, or else on a small local one."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qedflow.cli.options import overrides, reading
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.cli.demo_offers import Offer

# A wide search would go on paying for an unsolved problem until the deadline.
ENDPOINT_OPTIONS = ("--strategy", "rlcr", "--deadline", "20m")
# The deadline is for a slow machine, or for several problems.
LOCAL_OPTIONS = ("--preset", "smoke", "--deadline", "9m")
LOCAL_SETTINGS = {
    "QEDFLOW_RUN__PROMPTS": str(files("qedflow.prompts") / "small"),
    "QEDFLOW_ENDPOINTS__DEFAULT__PRICES__INPUT": "0",
    "QEDFLOW_ENDPOINTS__DEFAULT__PRICES__OUTPUT": "0",
    # A longer reply is usually a loop, and with no sampling a second try would be the same.
    "QEDFLOW_SAMPLING__MAX_TOKENS": "250",
    "QEDFLOW_RETRIES__REPLIES": "1",
    # The gate's replies are one line. This holds screening to 192 tokens, however it loops.
    "QEDFLOW_ROLES__REFEREE__MAX_TOKENS": "48",
    "QEDFLOW_ROLES__SCOPE__MAX_TOKENS": "48",
    # These have no short form, and each would take minutes to fail.
    "QEDFLOW_GATE__CITATIONS": "false",
    "QEDFLOW_GATE__SANITY": "false",
    "QEDFLOW_GATE__EXPOSITION": "false",
    # The server answers one call at a time, and a stream is silent until its turn.
    "QEDFLOW_TIMEOUTS__FIRST_TOKEN": "9m",
    "QEDFLOW_TIMEOUTS__IDLE": "9m",
    "QEDFLOW_TIMEOUTS__TOTAL": "9m",
}
PLAN = (
    "It will write a proof and review it. It is also tested as a referee, on four wrong proofs. A model this "
    "small usually sees no error in them. Then qedflow accepts nothing on its word, and the answer stays "
    "blank even if the proof is right."
)
LIMITS = (
    "A model this small only shows the steps of a run. It gets simpler prompts and fewer checks, so do not "
    "trust a proof that it passes or accepts. For real work, add --model PROVIDER:NAME, or set "
    "QEDFLOW_BASE_URL, QEDFLOW_MODEL and QEDFLOW_API_KEY."
)
_STOP_SECONDS = 30
# Variables that name a configured endpoint, or that cannot be met without it.
_OF_ENDPOINTS = tuple(
    f"QEDFLOW_{name}"
    for name in ("ENDPOINTS", "ROLES", "GATE", "BUDGET", "REWARD", "MODEL", "BASE_URL", "API_KEY")
)


def demo(
    context: typer.Context,
    problems: Annotated[Path, typer.Argument(metavar="INPUT", help="The problems to run.")],
    run_options: Annotated[
        list[str] | None, typer.Argument(metavar="-- OPTIONS", help="Options for `qedflow run`.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Take the first model on offer without asking. It may cost money.")
    ] = False,
    where: Annotated[
        bool,
        typer.Option("--where", help="Ask, print `endpoint`, `local` or PROVIDER:NAME, and run nothing."),
    ] = False,
    use: Annotated[
        str | None,
        typer.Option(metavar="CHOICE", help="Do not ask: use what `--where` printed, or only the `example`."),
    ] = None,
    example: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A finished run to offer in the console at the end.")
    ] = None,
    easy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="What the small model gets in place of INPUT, without `--only`."),
    ] = None,
) -> None:
    """Make a short run on your model, or a small local one."""
    if use == "example":
        with _signals_unwind():
            raise typer.Exit(_show_example(example))
    options = run_options or []
    given = _parse(context, [str(problems), "--out", str(_new_folder()), *options])
    choice = use or _choose(given, yes)
    if choice == "local" and (given["model"] or given["referee"]):
        raise InputError("The small local model takes no --model or --referee. Leave it out, or add --yes.")
    if where:
        typer.echo(choice)
        return
    if choice == "local" and easy is not None and not given["only"]:
        problems = easy
    # The user's options come last, where they override ours.
    run = [str(problems), "--out", given["out"]]
    with _signals_unwind():
        if choice == "local":
            code = _run_on_local_model([*run, *LOCAL_OPTIONS, *options], given)
        else:
            code = _run_on_endpoint([*run, *ENDPOINT_OPTIONS, *options], given, choice)
        with suppress(typer.Abort):
            if code < 128 and _has_results(given["out"]):
                _offer_run(given["out"])
            if code < 128 and example is not None:
                _offer_example(example)
    raise typer.Exit(code)


def _parse(context: typer.Context, arguments: list[str]) -> dict[str, Any]:
    """As ``qedflow run`` will read them, so that a wrong option is refused before any question."""
    from qedflow.cli.run import run
    from qedflow.core.config.loading import find_config

    app = typer.Typer(add_completion=False)
    app.command()(run)
    given = typer.main.get_command(app).make_context("run", arguments, context.parent).params
    return given | {"config": find_config(given["config"], os.environ)}


def _choose(given: Mapping[str, Any], yes: bool) -> str:
    from qedflow.cli.demo_offers import configured, models_at_hand

    if given["model"]:
        return "endpoint"
    own = configured(given["config"], os.environ)
    for choice, found in [("endpoint", "An endpoint is configured.")] if own else models_at_hand(os.environ):
        if yes:
            return choice
        offer = _offer(given, choice)
        _say(f"{found}\nThe demo can run {_problems(given)[1]} on {offer.models}. {offer.cost}")
        if not _has_terminal():
            _say(
                "There is no terminal to ask on, so it is not used and nothing is spent. Add --yes to use it."
            )
            break
        if _agrees("Use it? If you take no offer, a small free model is downloaded.", default=False):
            return choice
    return "local"


def _offer(given: Mapping[str, Any], choice: str) -> "Offer":
    from qedflow.cli.demo_offers import make_offer

    model = given["model"] if choice == "endpoint" else choice
    return make_offer(given["config"], os.environ, overrides(given["preset"], model, given["referee"]))


def _problems(given: Mapping[str, Any]) -> tuple[list[str], str]:
    """Options that keep the run to the one problem that its budget is for, and that in words."""
    from qedflow.core.config.loading import load_input_settings
    from qedflow.core.problems.reader import read_problems

    if given["only"]:
        return [], "the problems that you chose"
    flags = reading(given["split"], given["statement_key"], given["id_key"])
    settings = load_input_settings(given["config"], os.environ, flags)
    first = read_problems(Path(given["input"]), settings).problems[0]
    return [f"--only={first.id}"], f"the first problem of {given['input']}"


def _run_on_endpoint(arguments: Sequence[str], given: Mapping[str, Any], choice: str) -> int:
    from qedflow.cli.demo_offers import configured

    if choice == "endpoint" and not (given["model"] or configured(given["config"], os.environ)):
        raise InputError("No endpoint is configured. Leave out --use, or give it PROVIDER:NAME.")
    offer, (only, what) = _offer(given, choice), _problems(given)
    _say(f"Running {what} on {offer.models}. {offer.cost} The answers go to {given['out']}.")
    model = [] if choice == "endpoint" else ["--model", choice]
    return _run(["run", *arguments, *only, *model], {**os.environ, **offer.variables})


def _run_on_local_model(arguments: Sequence[str], given: Mapping[str, Any]) -> int:
    from qedflow.cli.demo_offers import configured
    from qedflow.cli.demo_summary import summary
    from qedflow.core.output.folder import OutputFolder
    from qedflow.serving.local import DEFAULT_MODEL, download, serve_model

    model = os.environ.get("QEDFLOW_LOCAL_MODEL") or DEFAULT_MODEL
    _say(f"{model}, a small open model, will run on this machine at no cost. It is downloaded once.")
    download(model)
    _say(f"\n{PLAN}\n\nStarting the model.")
    log, environment = Path(given["out"]) / "state" / "local-model.log", dict(os.environ)
    with serve_model(model, log) as server, NamedTemporaryFile(suffix=".toml") as empty:
        if configured(given["config"], os.environ):
            # The user declined these endpoints, and they would outrank the local one.
            environment = {name: it for name, it in os.environ.items() if not name.startswith(_OF_ENDPOINTS)}
            arguments = [*arguments, "--config", empty.name]
        code = _run(["run", *arguments], {**LOCAL_SETTINGS, **environment, **server.environment()})
    if code < 128 and _has_results(given["out"]):
        for paragraph in summary(OutputFolder(Path(given["out"]))):
            _say(f"\n{paragraph}")
    _say(f"\nThe model's server has stopped. {LIMITS}")
    return code


def _has_results(out: str) -> bool:
    """A run that was refused has none, and one in S3 has them elsewhere."""
    from qedflow.core.output.folder import OutputFolder

    return OutputFolder(Path(out)).results.is_file()


def _offer_run(out: str) -> None:
    """The run's own console closed with it, perhaps before anyone had looked."""
    if _has_terminal() and _agrees(
        "\nRead this run in the console? Ctrl-C closes it and goes on.", default=True
    ):
        with suppress(KeyboardInterrupt):
            _run(["ui", out], os.environ)
    # In full, since scripts/demo leaves the user's PATH as it was.
    _say(f"\nTo read this run later: {shlex.join([shutil.which('qedflow') or 'qedflow', 'ui', out])}")


def _offer_example(example: Path) -> None:
    _say(f"\n{example} is a finished run on real mathematics. Capable models wrote its proofs and reviews.")
    if not _has_terminal():
        _say("To read it in the console, run scripts/demo --example.")
    elif _agrees("Open it in the console? That is free.", default=True):
        _show_example(example)


def _show_example(example: Path | None) -> int:
    if example is None or not example.is_dir():
        raise InputError("There is no example run here. Give a run's output folder as --example DIR.")
    # The console writes in the folder that it shows.
    with TemporaryDirectory(prefix="qedflow-example-") as folder, suppress(KeyboardInterrupt):
        copy = shutil.copytree(example, Path(folder) / "example", symlinks=True)
        _say("This is a temporary copy, which is removed when the console closes.")
        return _run(["ui", str(copy)], os.environ)
    return 0


def _agrees(question: str, *, default: bool) -> bool:
    with redirect_stdout(sys.stderr):  # scripts/demo reads standard output.
        return typer.confirm(question, default=default, err=True)


def _has_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _run(arguments: Sequence[str], environment: Mapping[str, str]) -> int:
    from qedflow.flows.alerts.on_end import SKIP_VARIABLE

    # -P keeps the user's current folder from shadowing installed modules.
    command = [sys.executable, "-P", "-m", "qedflow", *arguments]
    # In a session of its own the run gets Ctrl-C once, from us; twice would cut its export short.
    process = subprocess.Popen(command, env={**environment, SKIP_VARIABLE: "1"}, start_new_session=True)
    try:
        code = process.wait()
    finally:
        try:
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return code if code >= 0 else 128 - code


@contextmanager
def _signals_unwind() -> Iterator[None]:
    """Make a kill or a closed terminal run the clean-up that Ctrl-C runs."""
    before = {
        number: signal.signal(number, lambda caught, _: sys.exit(128 + caught))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _new_folder() -> Path:
    started = datetime.now().astimezone()
    return Path("out") / f"demo-{started:%Y%m%d-%H%M%S}"


def _say(text: str) -> None:
    typer.echo(text, err=True)
