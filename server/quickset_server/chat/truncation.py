"""Drops the oldest turns of a conversation that has outgrown the context, where a request asks."""

from collections.abc import Awaitable, Callable, Sized
from dataclasses import replace

from quickset_engine.api import RequestError

from .conversation import Chat, system_texts


async def truncated(
    chat: Chat, prompt: Callable[[Chat], Awaitable[Sized]], capacity: int, max_tokens: int | None
) -> Chat:
    """Keep as much as leaves the reply its `max_tokens`, or an eighth of the capacity if less.

    The opening system text, the user's last message and the last call with its results stay.
    """
    room = min(max_tokens or capacity, capacity // 8)
    messages, first = chat.messages, len(system_texts(chat.messages))
    roles = [turn["role"] for turn in messages]
    asked = max((i for i, role in enumerate(roles) if role == "user"), default=first)
    # What is kept begins with one of the user's messages or, after the last, with a call.
    starts = [i for i in range(first, len(roles)) if roles[i] == ("user", "assistant")[i > asked]]
    starts = sorted({first, *starts})

    def without(count: int) -> Chat:
        start = starts[count]
        question = [messages[asked]] if start > asked and "user" in roles else []
        return replace(chat, messages=[*messages[:first], *question, *messages[start:]])

    async def fits(count: int) -> bool:
        try:
            return len(await prompt(without(count))) + room <= capacity
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    if await fits(0):
        return chat
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(middle) else (middle, high)
    # Each new cut costs a prefill of all that is kept. So it moves in steps of up to a quarter of
    # that, and the next few turns find their prefix in the cache.
    step = 1 << max((len(starts) - high).bit_length() - 3, 0)
    return without(high + -high % step)
