"""Runs what may be slow away from the event loop."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

Result = TypeVar("Result")

# Whether the present request's body is large. Other requests never wait for the threads of those.
is_heavy = ContextVar("is_heavy", default=False)

# Threads share the GIL, so more of them would finish no sooner. They would only slow the engine
# and the loop, and add up their peaks of memory.
THREADS = {True: 2, False: 8}
LIMITERS = {True: RunVar[CapacityLimiter]("heavy"), False: RunVar[CapacityLimiter]("light")}


async def off_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    kind = is_heavy.get()
    if not (limiter := LIMITERS[kind].get(None)):
        LIMITERS[kind].set(limiter := CapacityLimiter(THREADS[kind]))
    return await to_thread.run_sync(work, *arguments, limiter=limiter)
