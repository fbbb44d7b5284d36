"""``qedflow nodes bench``."""

import os
from functools import partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import Config, Json
from qedflow.cli.terminal import make_console, print_table, say
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.serving.bench.load import BenchPoint

MOST_USERS = 1000
Prompts = Annotated[
    Path | None,
    typer.Option(help="A prompt file, a set of problems, or a run's output folder. Default: built in."),
]


def bench(
    users: Annotated[str, typer.Option(help="The numbers of users to try, with commas.")] = "1,5,20,50",
    url: Annotated[
        str | None,
        typer.Option("--url", "--endpoint", help="An address or a configured name. Default: the solver's."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: as configured, or the one it lists.")] = None,
    key_env: Annotated[str | None, typer.Option(metavar="NAME", help="The variable with its key.")] = None,
    prompts: Prompts = None,
    rounds: Annotated[int, typer.Option(min=1, help="Requests that each user sends.")] = 3,
    max_tokens: Annotated[int, typer.Option(min=1, help="The cap on each reply.")] = 1024,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="Default: as configured.")] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Make every reply as long as the cap (SGLang, vLLM).")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves in this HTML file.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Measure an endpoint's speed and throughput under load."""
    import asyncio
    from contextlib import aclosing

    from qedflow.core.clock import SystemClock
    from qedflow.core.config.settings import Endpoint, Sampling
    from qedflow.serving.bench.load import measure
    from qedflow.serving.bench.prompts import read_prompts
    from qedflow.serving.bench.target import choose_endpoint, measuring_settings, reach
    from qedflow.serving.transport.http import HttpTransport

    levels, console, clock = _levels(users), make_console(stderr=True), SystemClock()
    _check_writable(out)
    settings = measuring_settings(config, os.environ)
    chosen = choose_endpoint(settings, os.environ, url, model, key_env)
    if ignore_eos:
        chosen = chosen.model_copy(update={"extra_body": chosen.extra_body | {"ignore_eos": True}})
    flags = {"max_tokens": max_tokens} | ({} if temperature is None else {"temperature": temperature})
    sampling = chosen.sampling.model_copy(update=flags)
    requests = sum(levels) * rounds
    workload = read_prompts(prompts, requests)

    async def sweep() -> tuple[Endpoint, list["BenchPoint"]]:
        points: list[BenchPoint] = []
        async with aclosing(HttpTransport(settings.timeouts, clock)) as transport:
            endpoint = await reach(transport, chosen)
            say(
                console, f"{requests:,} requests, for at most {requests * max_tokens:,} output tokens.", "dim"
            )
            # A server's first request is slow. The built-in prompt keeps the user's out of the cache.
            brief = Sampling(max_tokens=min(16, max_tokens), reasoning_effort=sampling.reasoning_effort)
            replicas, last = len(endpoint.base_url), read_prompts()[-1:]
            send = partial(measure, transport, clock, endpoint)
            await send(last, users=replicas, rounds=1, sampling=brief)
            for level in levels:
                say(console, f"Users: {level}", "dim")
                sent = sum(point.users for point in points) * rounds
                point = await send(workload, users=level, rounds=rounds, sampling=sampling, first=sent)
                points.append(point)
                if not point.completed:
                    say(console, "Every request failed, so the bench stops here.", "red")
                    break
        return endpoint, points

    endpoint, points = asyncio.run(sweep())
    simulated = any(point.simulated for point in points)
    if json:
        setup = {"model": endpoint.model, "replicas": endpoint.base_url, "max_tokens": max_tokens}
        rows = [point.model_dump(mode="json") for point in points]
        print(dumps(setup | {"simulated": simulated, "points": rows}))
    else:
        _show(points)
    if out is not None:
        source = (
            f"{len(workload)} prompts ({prompts or 'built in'}), replies of at most {max_tokens:,} tokens."
        )
        _draw(out, endpoint.model, f"{', '.join(endpoint.base_url)}. {source}", points)
        say(console, f"The curves are in {out}")
    raise typer.Exit(int(any(point.failed for point in points)))


def _levels(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(w.isdecimal() and len(w) < 9 and 1 <= int(w) <= MOST_USERS for w in words):
        raise InputError(f"--users is {text!r}. Give numbers from 1 to {MOST_USERS}, like 1,5,20,50.")
    return sorted(set(map(int, words)))


def _check_writable(out: Path | None) -> None:
    """Before the bench, which takes minutes of a rented node."""
    if out is None:
        return
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out is {out}. Name an HTML file, like curves.html.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{out} cannot be written, because {folder} is not a writable folder.")


def _notes(points: list["BenchPoint"]) -> list[str]:
    notes = [
        f"Users {point.users}: {failure.count} failed and left out ({failure.outcome}): {failure.detail}."
        for point in points
        for failure in point.failures
    ]
    if any(point.failed and point.completed for point in points):
        notes.append("Where requests failed, the others ran under a lighter load than was asked for.")
    if any(point.simulated for point in points):
        notes.append("The endpoint is SIMULATED: these figures say nothing about a real server.")
    return notes


def _table(points: list["BenchPoint"]) -> list[list[str]]:
    from qedflow.reports.page.charts import share_text

    def text(value: float | None, places: int = 1) -> str:
        return "unknown" if value is None else f"{value:,.{places}f}"

    titles = ["Users", "Tokens/s per user", "Slowest tenth", "First token (s)", "Slowest tenth"]
    return [[*titles, "Total tokens/s", "In flight", "Cached", "Completed", "Failed"]] + [
        [
            str(p.users),
            *map(text, (p.tokens_per_s_per_user, p.slow_tokens_per_s_per_user)),
            *(text(wait, 2) for wait in (p.first_token_s, p.slow_first_token_s)),
            *map(text, (p.total_tokens_per_s, p.mean_in_flight)),
            share_text(p.cache_share),
            *map(str, (p.completed, p.failed)),
        ]
        for p in points
    ]


def _show(points: list["BenchPoint"]) -> None:
    titles, *rows = _table(points)
    console = make_console()
    print_table(console, titles, rows, right=titles)
    for note in _notes(points):
        say(console, note, "yellow")


def _draw(out: Path, model: str, caption: str, points: list["BenchPoint"]) -> None:
    from qedflow.core.output.folder import write_output
    from qedflow.reports.page.curves import Curve, curves_page

    curves = [
        Curve("Output tokens/s per user (median)", [p.tokens_per_s_per_user for p in points]),
        Curve("Total output tokens/s", [p.total_tokens_per_s for p in points]),
        Curve("Seconds to first token (median)", [p.first_token_s for p in points]),
    ]
    users, failed = [point.users for point in points], {point.users for point in points if point.failed}
    page = curves_page(
        f"Bench: {model}", caption, users, curves, failed=failed, table=_table(points), notes=_notes(points)
    )
    write_output(out, page.encode(errors="replace"))
