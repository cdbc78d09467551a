"""What a peer does for a call that waits: look for its dedup row, wait, and write the row."""

import asyncio
import time
from typing import Any

from django.conf import settings

from benchmarks.work import Data

SECONDS, AT_ONCE, CONNECTIONS = 0.2, settings.AT_ONCE, 10
LOOK = "SELECT 1 FROM benchmarks_called WHERE business_id = {0}"
WRITE = "INSERT INTO benchmarks_called VALUES ({0}, {1}) ON CONFLICT DO NOTHING"


def address() -> str:
    return "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**settings.DATABASES["default"])


class AsyncCalls:
    """On asyncpg, which is the fastest that a peer's user could write."""

    pool: Any

    async def connect(self) -> None:
        import asyncpg

        async def keep_session(connection: Any) -> None:
            """Its default is a round trip for each use."""

        sizes = {"min_size": CONNECTIONS, "max_size": CONNECTIONS}
        self.pool = await asyncpg.create_pool(address(), reset=keep_session, **sizes)

    async def call(self, data: Data) -> None:
        if not await self.pool.fetchval(LOOK.format("$1"), data["id"]):
            await asyncio.sleep(SECONDS)
            await self.pool.execute(WRITE.format("$1", "$2"), data["id"], time.time())
