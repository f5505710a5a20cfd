"""A reply that is a call in plain JSON, which models of any format write now and then."""

from ..formats.reader import Parse, Reader


def untagged(names: str) -> str:
    """A pattern for all that comes before the arguments. Its one group is the name."""
    return (
        r'\s*(?:```(?:json)?\s*)?\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        rf'"name"\s*:\s*"({names})"\s*,\s*"(?:arguments|parameters)"\s*:'
    )


def parse_untagged(reader: Reader, names: str, is_native: bool) -> Parse[None]:
    """Where that is not the model's format, it has to be the whole reply."""
    start = reader.at
    found = yield from reader.match(untagged(names))
    if found and is_native:
        reader.start_call(found[1])
        reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        yield from _close_untagged(reader)
        return
    pieces: list[str] = []
    if found and (yield from reader.json_value(pieces.append)):
        is_closed = yield from _close_untagged(reader)
        if is_closed and not reader.rest:
            reader.start_call(found[1])
            reader.add_arguments("".join(pieces))
            reader.in_call = False
            return
    reader.at = start


def _close_untagged(reader: Reader) -> Parse[bool]:
    is_closed = yield from reader.accept("}")
    yield from reader.accept("```")
    yield from reader.skip_space()
    return bool(is_closed)
