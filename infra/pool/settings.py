"""A run's settings, as its workers get them.

They name where keys go and which programs run. So they travel in PostgreSQL, and not with the manifest,
which anyone who may write to the bucket can change.
"""

import json
from collections.abc import Mapping

from pydantic import JsonValue

from qedflow.core.errors import ConfigError
from qedflow.infra.pool.leases import DATABASE_VARIABLE, Database
from qedflow.infra.s3.bucket import S3Location


async def publish_settings(database: Database, run: S3Location, settings: Mapping[str, JsonValue]) -> None:
    upsert = """INSERT INTO qedflow_settings VALUES (%s, %s)
        ON CONFLICT (address) DO UPDATE SET settings = excluded.settings"""
    await database.transact(lambda db: db.execute(upsert, [str(run), json.dumps(settings)]))


async def published_settings(database: Database, run: S3Location) -> dict[str, JsonValue]:
    query = "SELECT settings FROM qedflow_settings WHERE address = %s"
    if (row := await database.transact(lambda db: db.execute(query, [str(run)]).fetchone())) is None:
        raise ConfigError(
            f"PostgreSQL has no settings for {run}. Start it with qedflow pool run, and give every machine "
            f"the same {DATABASE_VARIABLE}."
        )
    return dict(json.loads(row[0]))
