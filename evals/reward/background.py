"""A scorer on a thread of its own, for trainers that have no event loop to give it."""

import asyncio
import atexit
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from pathlib import Path

from qedflow.core.config.loading import find_config, load_settings
from qedflow.core.config.settings import Settings
from qedflow.evals.reward.rollouts import Reward, Rollout
from qedflow.evals.reward.scoring import open_scorer

DEFAULT_FOLDER = Path("out", "reward")


def settings_from(config: str | Path | None) -> Settings:
    """As a command finds them: the file named, else QEDFLOW_CONFIG or ./qedflow.toml, and the variables."""
    return load_settings(find_config(Path(config) if config else None, os.environ), os.environ, {})


class BackgroundScorer:
    """Any thread may call it. It is closed when the process ends, if not before."""

    def __init__(self, settings: Settings, folder: Path, judges: Sequence[str] | None = None) -> None:
        self._loop, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, name="qedflow-reward", daemon=True)
        self._thread.start()
        self._process = os.getpid()
        atexit.register(self.close)
        opening = self._stack.enter_async_context(open_scorer(settings, folder, judges))
        try:
            self._scorer = asyncio.run_coroutine_threadsafe(opening, self._loop).result()
        except BaseException:
            self.close()
            raise

    def submit(self, rollout: Rollout) -> Future[Reward]:
        return asyncio.run_coroutine_threadsafe(self._scorer.score(rollout), self._loop)

    def judges_fault(self) -> str | None:
        return asyncio.run_coroutine_threadsafe(self._scorer.judges_fault(), self._loop).result()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._process == os.getpid() and not self._loop.is_closed():  # A forked child has no thread.
            try:
                asyncio.run_coroutine_threadsafe(self._stack.aclose(), self._loop).result()
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
