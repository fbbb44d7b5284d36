"""Prefect's own server and workers, as processes."""

import os
import subprocess
import sys
import uuid
from contextlib import suppress

import httpx
from running import Command


class Prefect(Command):
    """The ``prefect`` command, in a folder of its own."""

    def __init__(self, folder, *arguments, env):
        (folder / "tmp").mkdir(parents=True)
        self._mark, self._output = uuid.uuid4().hex, folder / "output.txt"
        own = {"PREFECT_HOME": str(folder), "TMPDIR": str(folder / "tmp"), "TEST_MARK": self._mark}
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "prefect", *map(str, arguments)],
                env={**os.environ, **env, **own},
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


def healthy(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
