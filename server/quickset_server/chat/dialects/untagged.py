"""A reply that is calls in plain JSON, which models of any format write now and then."""

from ..formats.reader import Parse, Reader

FENCE = r"(?:```(?:json)?\s*)?"
WRAPPER = r"(?:<\w{1,32}>\s*)?(?:\[\s*)?"  # a tag that the model has made up, and a list's bracket


def untagged(names: str, is_native: bool) -> str:
    """A pattern for all that comes before the first arguments. Its one group is the name."""
    return rf"\s*{FENCE}{'' if is_native else WRAPPER}{_head(names)}"


def parse_untagged(reader: Reader, names: str, is_native: bool, is_single: bool) -> Parse[None]:
    """Where that is not the model's format, it has to be the whole reply.

    A grammar holds only the first such call, so a chat that counts on the grammar asks for one.
    """
    start = reader.at
    found = yield from reader.match(untagged(names, is_native))
    if found and is_native:
        reader.start_call(found[1])
        reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        yield from reader.accept("}")
        yield from _close(reader)
        return
    calls: list[tuple[str, list[str]]] = []
    while found:
        pieces: list[str] = []
        calls.append((found[1], pieces))
        if not ((yield from reader.json_value(pieces.append)) and (yield from reader.accept("}"))):
            reader.at = start
            return
        found = None if is_single else (yield from reader.match(rf"\s*(?:,\s*)?{_head(names)}"))
    if calls:
        yield from reader.accept("]")
        yield from reader.match(r"\s*</\w+>")
        yield from _close(reader)
    if reader.rest:
        reader.at = start
        return
    for name, pieces in calls:
        reader.start_call(name)
        reader.add_arguments("".join(pieces))
        reader.in_call = False


def _close(reader: Reader) -> Parse[None]:
    yield from reader.accept("```")
    yield from reader.skip_space()


def _head(names: str) -> str:
    return (
        r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        rf'"name"\s*:\s*"({names})"\s*,\s*"(?:arguments|parameters)"\s*:'
    )
