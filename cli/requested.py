"""The process that carries out a ``RunRequest``. Its argument is the descriptor of the request's file."""

import logging
import os
import sys

import typer

from qedflow.cli.resume import resume
from qedflow.cli.run import run
from qedflow.cli.terminal import make_console, say
from qedflow.core.errors import QedflowError, UsageError
from qedflow.flows.console.launch import REQUESTED_VARIABLE
from qedflow.flows.run.request import RunRequest, RunResult


def _result_of(request: RunRequest) -> RunResult:
    try:
        if request.input is None:
            resume(request.out)
        else:
            run(**request.model_dump())
    except typer.Exit as ended:
        return RunResult(interrupted=ended.exit_code > 1)
    except QedflowError as error:
        say(make_console(stderr=True), f"qedflow: {error}")
        return RunResult(interrupted=False, error=str(error), refused=isinstance(error, UsageError))
    except Exception as error:
        logging.getLogger(__name__).exception("The run failed.")
        return RunResult(interrupted=False, error=f"Unexpected {error!r}. See state/logs/run.log.")
    return RunResult(interrupted=False)


if __name__ == "__main__":
    os.environ[REQUESTED_VARIABLE] = "1"
    with os.fdopen(int(sys.argv[1]), "r+b") as file:
        file.seek(0)
        result = _result_of(RunRequest.model_validate_json(file.read()))
        file.seek(0)
        file.truncate(file.write(result.model_dump_json().encode()))
