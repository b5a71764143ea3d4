"""The ways in which a request or a command can fail."""

from typing import ClassVar


class RequestError(ValueError):
    """A bad request. `param` is the path of the field at fault, and the message names it too."""

    type = "invalid_request_error"
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class ContextExceeded(RequestError):
    """The prompt leaves too little of the context for an answer."""


class MediaCacheMiss(RequestError):
    """A uuid came without its media, and is not known. The caller should send the media again."""

    type = "media_cache_miss"


class Unauthorized(RequestError):
    headers: ClassVar[dict[str, str]] = {"www-authenticate": "Bearer"}

    def __init__(self, message: str) -> None:
        super().__init__(message, status=401)


class Overloaded(RequestError):
    """The queue is full. The same request may succeed later."""

    type = "rate_limit_error"
    headers: ClassVar[dict[str, str]] = {"retry-after": "1"}

    def __init__(self, message: str) -> None:
        super().__init__(message, status=429)


class EngineError(RuntimeError):
    """The engine failed a request (500), or cannot take one (503)."""

    type = "server_error"
    param = None
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class Quarantined(EngineError):
    """The request kills the engine, so sending it again will not help."""

    headers: ClassVar[dict[str, str]] = {"x-should-retry": "false"}  # OpenAI's clients would retry a 500


class CommandError(Exception):
    """An error that a command prints without a traceback, since its message is all that the user needs."""


class StartError(CommandError, ValueError):
    """Foveal cannot start with this model or these settings."""


class BenchError(CommandError):
    """A benchmark or a drill cannot go on."""


class BatchError(CommandError):
    """A batch's files cannot be used."""


class ChatError(CommandError):
    """A chat cannot read a file, or gets no answer."""


def bad_request(param: str, problem: str) -> RequestError:
    """Make a 400 whose message is the field's name, followed by `problem`."""
    return RequestError(f"{param} {problem}", param)


def quoted(value: object, limit: int = 80) -> str:
    """Escape and shorten a caller's value for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[:limit] + "..."
