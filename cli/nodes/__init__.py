"""``qedflow nodes``: SGLang on rented nodes."""

import typer

from qedflow.cli.nodes.bench import bench
from qedflow.cli.nodes.fit import fit
from qedflow.cli.nodes.parity import parity
from qedflow.cli.nodes.plan import plan
from qedflow.cli.nodes.quantize import quantize
from qedflow.cli.nodes.servers import down, logs, status, tunnel
from qedflow.cli.nodes.tune import tune
from qedflow.cli.nodes.up import up

nodes = typer.Typer(help="Serve an open model on rented GPUs, with SGLang.", no_args_is_help=True)
for command in (plan, up, status, logs, tunnel, down, bench, fit, tune, parity, quantize):
    nodes.command()(command)
