"""The errors that name a cause which the user can fix. Each message is one line."""


class LoadError(Exception):
    """A model or drafter cannot be served."""


class RequestError(ValueError):
    """A request is refused before any work is done for it."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def one_line(error: BaseException) -> str:
    """Someone else's exception, short enough to end a message of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
