"""``qedflow reward``: the reward for training a prover, over HTTP."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qedflow.cli.options import Config, Model, Preset, Referees, overrides
from qedflow.cli.terminal import make_console, say, warn
from qedflow.core.errors import ConfigError

_OUTAGE_SECONDS = 60.0
"""Unless ``retries.outage`` is set. A client should hear of a dead judge before its own time runs out."""


def reward(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8766,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the journals and the token log.")] = Path(
        "out", "reward"
    ),
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    preset: Preset = None,
) -> None:
    """Score a trainer's rollouts over HTTP. The harshest of several judges gives the reward."""
    import asyncio
    import gc
    import secrets
    from urllib.parse import quote

    from qedflow.core.config.loading import find_config, load_settings, shadowed
    from qedflow.core.config.settings import NO_ENDPOINT
    from qedflow.core.config.variables import read_variable
    from qedflow.evals.reward.scoring import Scorer, open_scorer
    from qedflow.evals.reward.server import TOKEN_VARIABLE, serving
    from qedflow.flows.backends.children import on_stop_signals
    from qedflow.serving.loopback import listen
    from qedflow.serving.same_site import is_loopback
    from qedflow.tools.lean.judge import lean_if_there

    host = host.strip() or "127.0.0.1"  # An empty one would mean every address.
    path, console = find_config(config, os.environ), make_console(stderr=True)
    flags = overrides(preset, model, referee)
    if referee:
        flags["reward"] = {"judges": flags["gate"]["referees"]}
    settings = load_settings(path, os.environ, flags)
    if "outage" not in settings.retries.model_fields_set:
        retries = settings.retries.model_copy(update={"outage": _OUTAGE_SECONDS})
        settings = settings.model_copy(update={"retries": retries})
    if not settings.endpoints and lean_if_there(settings.lean, out / "state") is None:
        raise ConfigError(NO_ENDPOINT)
    chosen = read_variable(os.environ, TOKEN_VARIABLE)
    token = chosen or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{TOKEN_VARIABLE} goes in a header, so it must be printable ASCII.")
    warn(*shadowed(path, os.environ))
    if not is_loopback(host):
        warn("The token and the rollouts cross the network unencrypted. Use this only on one that you trust.")

    async def warn_of_faults(scorer: Scorer) -> None:
        if fault := await scorer.judges_fault():
            warn(fault)

    async def serve() -> None:
        stopped = asyncio.Event()
        on_stop_signals(lambda _: stopped.set())
        async with (
            open_scorer(settings, out) as scorer,
            serving(scorer, listener, token, settings.reward.at_once),
        ):
            judges = ", ".join(settings.endpoints[name].model for name in scorer.judges) or "Lean alone"
            say(console, f"Scoring with {judges} until Ctrl-C. The journals are in {out}. Post to:")
            password = f"${TOKEN_VARIABLE}" if chosen else token
            typer.echo(f"http://qedflow:{password}@{address}/reward")
            if quote(token, safe="") != token:
                warn("In a URL, this token must be percent-encoded.")
            checking = asyncio.create_task(warn_of_faults(scorer))
            await stopped.wait()
            checking.cancel()

    gc.set_threshold(2_000, 5, 2)  # Finished calls leave cycles, which the usual setting keeps for long.
    with listen(port, host) as listener:
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        asyncio.run(serve())
