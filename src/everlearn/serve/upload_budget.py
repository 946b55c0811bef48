"""How many bytes of images to predict are in memory at once. Other requests wait, still unread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException

from everlearn.runtime.device import release_freed_memory

SHARED_BYTES = 64 * 10**6
SHARED_BYTES_UNDER_CAP = 4 * 10**6
WAIT_SECONDS = 60


class UploadBudget:
    """A budget of bytes that requests share, and one extra slot for a request that does not fit.

    So any request gets its turn, and a large one on a slow link holds up no camera's small frames.
    """

    def __init__(self, *, capped: bool) -> None:
        self._free_bytes = SHARED_BYTES_UNDER_CAP if capped else SHARED_BYTES
        self._slot_taken = False
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        """Hold room for a body of that size, waiting for it if need be."""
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
                self._free_bytes += size
            else:
                release_freed_memory()
                self._slot_taken = False
            self._freed.set()

    async def _take(self, size: int) -> bool:
        """Wait for room and take it. True if that is in the shared bytes, False in the slot."""
        while size > self._free_bytes and self._slot_taken:
            self._freed.clear()
            await self._freed.wait()
        if size <= self._free_bytes:
            self._free_bytes -= size
            return True
        self._slot_taken = True
        return False
