"""Runs what may be slow away from the event loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

Result = TypeVar("Result")

# Threads share the GIL, so more of them would finish no sooner. They would only slow the engine
# and the loop, and add up their peaks of memory. Light work never waits for heavy work.
LIMITERS = {True: RunVar[CapacityLimiter]("heavy"), False: RunVar[CapacityLimiter]("light")}
THREADS = {True: 1, False: 8}


async def off_loop(work: Callable[..., Result], *arguments: Any, is_heavy: bool = False) -> Result:
    if not (limiter := LIMITERS[is_heavy].get(None)):
        LIMITERS[is_heavy].set(limiter := CapacityLimiter(THREADS[is_heavy]))
    return await to_thread.run_sync(work, *arguments, limiter=limiter)
