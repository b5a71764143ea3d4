"""One log format for every process, since they share a terminal."""

import logging
import select
import sys

_STDERR = 2


class _NonBlockingHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines while standard error is full. Otherwise a pipe that nobody reads would stop the server."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.stream and self.stream is sys.__stderr__ and not select.select([], [_STDERR], [], 0)[1]:
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            remark = f"{dropped} lines were dropped, since nothing read the log"
            super().emit(logging.makeLogRecord({"msg": remark, "levelname": "WARNING"}))
        super().emit(record)


def configure_logging(package: str, role: str) -> None:
    """Send warnings, and the package's own information, to standard error."""
    line_format, handler = f"%(asctime)s %(levelname)s {role}: %(message)s", _NonBlockingHandler()
    logging.basicConfig(format=line_format, datefmt="%H:%M:%S", handlers=[handler])
    # huggingface_hub has its own handler, so its lines would appear twice.
    handler.addFilter(lambda record: not record.name.startswith("huggingface_hub"))
    logging.getLogger(package).setLevel(logging.INFO)
