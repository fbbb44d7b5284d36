"""What a pool's run reads from S3 at its start, against moto and on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import boto3
import pytest
from moto_server import moto, s3_faults  # noqa: F401
from recorded import START, Recorded

from qedflow.core.clock import Deadline
from qedflow.core.config.loading import load_settings
from qedflow.core.output.folder import OutputFolder
from qedflow.flows.backends.pool.download import deadline_in_force, download
from qedflow.flows.backends.pool.waiting import StalledError
from qedflow.infra.s3.bucket import Bucket, S3Location
from qedflow.infra.s3.mirror import Mirror

pytestmark = pytest.mark.slow


class Clock:
    time, step = START, 0

    def now(self):
        return self.time

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)
        self.time += self.step


@pytest.fixture
def bucket(moto):  # noqa: F811
    boto3.client("s3").create_bucket(Bucket="runs")
    return Bucket(S3Location.parse("s3://runs/pool"))


async def test_a_resume_keeps_to_the_runs_own_deadline_and_not_to_the_flag(bucket, tmp_path):
    async def ends_at(now, extend=None):
        settings = load_settings(None, {"QEDFLOW_DEADLINE": "20s"})
        spec = SimpleNamespace(started_at=now, settings=settings, extend=extend)
        return (await deadline_in_force(spec, bucket, Clock())).ends_at

    assert await ends_at(START) == START + 20
    folder = Recorded(tmp_path, "p").folder
    Mirror(bucket, folder).push()
    own = folder.read_manifest().deadline.ends_at
    assert await ends_at(START) == own != START + 20
    assert await ends_at(START, extend=5) == own + 5
    assert await ends_at(own + 100, extend=5) == own + 105


async def test_a_download_that_s3_keeps_answering_may_outlast_the_deadline(bucket, tmp_path, monkeypatch):
    Mirror(bucket, Recorded(tmp_path / "there", *"abcdefgh").folder).push()
    clock, get = Clock(), bucket.get

    def slow(name):
        found = get(name)
        clock.time += 9
        return found

    monkeypatch.setattr(bucket, "get", slow)
    monkeypatch.setattr("qedflow.infra.s3.bucket._AT_ONCE", 1)
    here = OutputFolder(tmp_path / "here")
    await download(Mirror(bucket, here), Deadline.starting(START - 60, 60), clock)
    assert clock.time > START + 60
    assert len(list(here.state.glob("journals/*.db"))) == 8


@pytest.mark.parametrize(("left", "given_up_after"), [(30, 28), (86_400, 60), (-100, 60)])
async def test_a_stalled_download_ends_after_a_minute_or_before_the_deadline(
    bucket,
    tmp_path,
    s3_faults,  # noqa: F811
    left,
    given_up_after,
):
    clock, s3_faults.stalled = Clock(), "/"
    clock.step = 4
    with pytest.raises(StalledError, match="S3 did not answer"):
        await download(
            Mirror(bucket, OutputFolder(tmp_path)), Deadline.starting(START + left - 60, 60), clock
        )
    assert clock.time == START + given_up_after
