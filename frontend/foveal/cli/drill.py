"""`foveal drill`."""

import argparse
import logging
import sys
from itertools import groupby

from foveal.cli.model_flags import add_engine_flags, read_configs
from foveal.cli.values import within

logger = logging.getLogger(__name__)

FAULTS = (
    *("kill", "freeze", "stall", "garbage", "poison", "hang_ups", "thrash"),
    *("weights", "temp", "busy", "greedy", "rollback"),
)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--faults", nargs="+", choices=FAULTS, default=FAULTS, metavar="NAME", help="of: %(choices)s (all)")
    add("--times", type=within(int, 1), default=1, metavar="N", help="repeats of each fault (%(default)s)")
    add(
        "--streams",
        type=within(int, 1, 1024),
        default=8,
        metavar="N",
        help="streams that run during each fault (%(default)s)",
    )
    add("--tokens", type=within(int, 1), default=64, metavar="N", help="tokens an answer (%(default)s)")
    add_engine_flags(parser, dtype="float32")


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from foveal.tools.drill.report import Outcome, format_outcomes
    from foveal.tools.drill.run import start_drill

    config, *_ = read_configs(arguments)
    outcomes: list[Outcome] = []

    async def run_all() -> None:
        # A store would hide the cost of a restart, so only the rollback fault gets one.
        for with_redis, faults in groupby(arguments.faults, lambda fault: fault == "rollback"):
            async with start_drill(config, arguments.streams, arguments.tokens, with_redis) as drill:
                for fault in faults:
                    logger.info("injecting: %s", fault)
                    outcomes.append(await drill.run(fault, arguments.times))

    try:
        uvloop.run(run_all())
    finally:
        if outcomes:
            print(format_outcomes(outcomes))
    if any(outcome.failures for outcome in outcomes):
        sys.exit(1)
