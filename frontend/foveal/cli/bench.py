"""`foveal bench`."""

import argparse

from foveal.cli.values import within

WORKLOADS = ("cold", "followup", "followup_12mp", "moved", "screen", "stall", "decode_1", "decode_16")


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    add("--api-key", metavar="KEY", help="if the server wants one")
    add("--model", help="the model to ask for (the first that the server lists)")
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=WORKLOADS,
        metavar="NAME",
        help="of: %(choices)s (all)",
    )
    add(
        "--repeats",
        type=within(int, 1),
        default=3,
        metavar="N",
        help="each figure is a median of N (%(default)s)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from foveal.bench.client import Target
    from foveal.bench.report import format_report, run_benchmark

    target = Target(arguments.url, arguments.model, arguments.api_key)

    print(format_report(run_benchmark(target, arguments.workloads, arguments.repeats)))
