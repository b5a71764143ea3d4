"""One log format for every process, since they share a terminal."""

import logging
import select
import sys

_STDERR = 2


class _Impatient(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops the lines that standard error cannot take now. A pipe that nobody reads would stop the server."""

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
    form, handler = f"%(asctime)s %(levelname)s {role}: %(message)s", _Impatient()
    logging.basicConfig(format=form, datefmt="%H:%M:%S", handlers=[handler])
    # The hub's client writes its own lines, so they would stand twice.
    handler.addFilter(lambda record: not record.name.startswith("huggingface_hub"))
    logging.getLogger(package).setLevel(logging.INFO)
