"""One log format for every process, since they share a terminal."""

import logging


def configure_logging(package: str, role: str) -> None:
    """Send warnings, and the package's own information, to standard error."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {role}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger(package).setLevel(logging.INFO)
