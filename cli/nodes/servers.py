"""``qedflow nodes status``, ``logs``, ``tunnel`` and ``down``: the servers that ``up`` started."""

import json as jsonlib
import signal
import threading
import time
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.nodes.up import Force, InventoryFile, NodeNames
from qedflow.cli.options import Json
from qedflow.cli.terminal import cell, make_console, print_table, say, warn
from qedflow.core.errors import ConfigError
from qedflow.core.wording import printable

if TYPE_CHECKING:
    from qedflow.infra.nodes.inventory import Node

_COLUMNS = {
    "Restarts": ("restarts", "d"),
    "Running": ("running", "d"),
    "Queued": ("queued", "d"),
    "Tokens/s": ("tokens_per_s", ",.0f"),
    "KV use": ("kv_usage", ".0%"),
    "Cache hits": ("cache_share", ".0%"),
    "Accept length": ("accept_length", ".2f"),
}


def status(inventory: InventoryFile, node: NodeNames = None, json: Json = False) -> None:
    """Show each node's state, load, cache hits and speculation."""
    from qedflow.infra.nodes.fleet import look_at
    from qedflow.infra.nodes.inventory import load_inventory

    nodes = load_inventory(inventory)
    seen = look_at(nodes, nodes.select(node or ()))
    if json:
        typer.echo(jsonlib.dumps({"nodes": [each.model_dump(mode="json") for each in seen]}, indent=1))
    else:
        console, rows = make_console(), []
        for each in seen:
            figures = [(getattr(each, name), form) for name, form in _COLUMNS.values()]
            cells = ["-" if value is None else format(value, form) for value, form in figures]
            rows.append((each.node, cell(each.state, "green" if each.well else "red"), *cells))
        print_table(console, ("Node", "State", *_COLUMNS), rows, right=_COLUMNS)
        for each in seen:
            if each.error:
                say(console, f"{each.node}: {each.error}", "red")
    if not all(each.well for each in seen):
        raise typer.Exit(1)


def logs(
    inventory: InventoryFile,
    node: NodeNames = None,
    tail: Annotated[int, typer.Option(min=1, help="Lines from the end of each log.")] = 100,
    whole: Annotated[bool, typer.Option("--all", help="The whole log, as `nodes fit` wants it.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
) -> None:
    """Print the servers' logs. With several nodes, each line starts with its node's name."""
    from qedflow.core.threads import in_parallel
    from qedflow.infra.nodes.errors import NodeError
    from qedflow.infra.nodes.fleet import follow_log, node_log
    from qedflow.infra.nodes.inventory import load_inventory

    nodes = load_inventory(inventory)
    chosen, count = nodes.select(node or ()), None if whole else tail

    def show(each: "Node") -> bool:
        prefix = f"{each.name} | " if len(chosen) > 1 else ""
        try:
            for text in follow_log(nodes, each, count) if follow else [node_log(nodes, each, count)]:
                typer.echo("\n".join(prefix + printable(line) for line in text.splitlines()))
        except NodeError as error:
            warn(f"{each.name}: {error}", style="red")
            return False
        return True

    if not all(in_parallel(show, chosen)):
        raise typer.Exit(1)


def tunnel(inventory: InventoryFile, node: NodeNames = None) -> None:
    """Hold the tunnels open until Ctrl-C, reconnecting any that drops."""
    from qedflow.core.threads import in_parallel
    from qedflow.infra.nodes.inventory import load_inventory
    from qedflow.infra.nodes.ssh import hold_tunnel

    chosen = [each for each in load_inventory(inventory).select(node or ()) if each.access == "tunnel"]
    if not chosen:
        raise ConfigError(f'{inventory} has no such node with access = "tunnel". Set it, then run `up`.')
    console, stop = make_console(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())

    def hold(each: "Node") -> bool:
        return hold_tunnel(
            each, stop, lambda news: say(console, f"{time.strftime('%H:%M:%S')} {each.name} {news}")
        )

    if not all(in_parallel(hold, chosen)):
        raise typer.Exit(1)


def down(
    inventory: InventoryFile,
    node: NodeNames = None,
    force: Force = False,
    release: Annotated[
        bool, typer.Option("--release", help="Then end each node's rental, by its `release` command.")
    ] = False,
    json: Json = False,
) -> None:
    """Stop and remove this inventory's containers. The weights stay on the nodes."""
    from qedflow.infra.nodes import release as releasing
    from qedflow.infra.nodes.fleet import take_down
    from qedflow.infra.nodes.inventory import load_inventory

    nodes = load_inventory(inventory)
    chosen = nodes.select(node or ())
    releases = releasing.release(nodes, chosen, force=force) if release else []
    removals = releases or take_down(nodes, chosen, force=force)
    if json:
        typer.echo(jsonlib.dumps({"nodes": [each.model_dump(mode="json") for each in removals]}, indent=1))
    else:
        console = make_console()
        for each in removals:
            done = f"removed {', '.join(each.removed)}" if each.removed else "nothing of ours is there"
            say(console, f"{each.node}: {each.error or done}", "red" if each.error else "")
        for each in filter(lambda it: it.released, releases):
            say(console, f"{each.node}: released (its command succeeded).", "green")
        if not release:
            how = "with --release" if all(each.release for each in chosen) else "at your provider"
            say(console, f"The nodes are billed until you release them {how}.")
    billed = [each for each in releases if not each.released]
    warn(
        *(f"{it.node}: NOT RELEASED, and may still be billed. {it.release_error}" for it in billed),
        style="red",
    )
    if billed or (not release and any(each.error for each in removals)):
        raise typer.Exit(1)
