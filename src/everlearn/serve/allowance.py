"""How many bytes of images to predict are in memory at once. Other requests wait, still unread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException

from everlearn.runtime.device import release_freed_memory

SHARED_BYTES, SHARED_BYTES_UNDER_CAP = 64 * 10**6, 4 * 10**6
WAIT_SECONDS = 60


class Allowance:
    """Requests share some bytes, and one at a time that does not fit in them is let in as well.

    So any request gets its turn, and a large one on a slow link holds up no camera's small frames.
    """

    def __init__(self, *, capped: bool) -> None:
        self._left = SHARED_BYTES_UNDER_CAP if capped else SHARED_BYTES
        self._extra_taken = False
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        try:
            shared = await asyncio.wait_for(self._take(size), WAIT_SECONDS)
        except asyncio.TimeoutError as error:
            raise HTTPException(
                429, "Other uploads fill the server's memory. Try again.", {"Retry-After": "1"}
            ) from error
        try:
            yield
        finally:
            if shared:
                self._left += size
            else:
                release_freed_memory()
                self._extra_taken = False
            self._freed.set()

    async def _take(self, size: int) -> bool:
        """Whether it was taken from the shared bytes."""
        while size > self._left and self._extra_taken:
            self._freed.clear()
            await self._freed.wait()
        if size <= self._left:
            self._left -= size
            return True
        self._extra_taken = True
        return False
