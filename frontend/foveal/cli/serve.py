"""`foveal serve`."""

import argparse
import os

from foveal.cli.model_flags import add_model_flags, early_fork_server, read_configs, take_model_from_names
from foveal.cli.parser import CONFIG_FLAG
from foveal.cli.values import ExtendOrigins, api_key, host_name, root_path, within
from foveal.errors import StartError

DEFAULT_PORT = 8000
KEY_VARIABLE = "FOVEAL_API_KEY"


def add_to(parser: argparse.ArgumentParser) -> None:
    add, count, mebibytes = parser.add_argument, within(int, 1), within(float, 0)
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=within(int, 0, 65535), default=DEFAULT_PORT, help="0 takes a free one (%(default)s)")
    add(CONFIG_FLAG, metavar="FILE", help="these flags as YAML; the command line wins")
    add_model_flags(parser)
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate chain, in PEM (plain HTTP)")
    add("--ssl-keyfile", metavar="FILE", help="its private key (in the certificate's file)")
    add(
        "--root-path", type=root_path, metavar="/PATH", help="the prefix under which a proxy shows the server"
    )
    add(
        "--allowed-origins",
        nargs="+",
        action=ExtendOrigins,
        metavar="ORIGIN",
        help="the sites whose pages may call this server, or '*' (none)",
    )
    add(
        "--allowed-hosts",
        nargs="+",
        action="extend",
        type=host_name,
        metavar="HOST",
        help="other names that a loopback server without a key answers to, or '*' (none)",
    )
    add(
        "--api-key",
        nargs="+",
        action="extend",
        type=api_key,
        metavar="KEY",
        help=f"each request must send one of these keys (${KEY_VARIABLE}, or none)",
    )
    add("--max-body-mb", type=mebibytes, metavar="MB", help="the largest request body (1536)")
    add("--max-num-queued-reqs", type=count, metavar="N", help="choices open at once, running or not (2048)")
    add("--max-queued-mb", type=mebibytes, metavar="MB", help="memory for all open requests (4096)")
    add("--shutdown-timeout", type=within(float, 0), metavar="S", help="wait for open requests (no limit)")
    add(
        "--disable-access-log",
        "--disable-uvicorn-access-log",
        action="store_true",
        help="write no line for each request; the second name is vLLM's",
    )


def run(arguments: argparse.Namespace) -> None:
    take_model_from_names(arguments)
    if not arguments.api_key and KEY_VARIABLE in os.environ:
        arguments.api_key = os.environ[KEY_VARIABLE].split()
        if not arguments.api_key:
            raise StartError(f"{KEY_VARIABLE} is empty; unset it to serve without a key")
    with early_fork_server(arguments) as fork_server:
        import uvloop

        from foveal.server.middleware import is_local
        from foveal.server.server import bind, serve
        from foveal.server.tls import tls_context

        tls, host = tls_context(arguments.ssl_certfile, arguments.ssl_keyfile), arguments.host
        with bind(host, arguments.port) as listener:
            if is_local(listener.getsockname()[0]) and not is_local(host):  # this machine's host name
                arguments.allowed_hosts = [*(arguments.allowed_hosts or ()), host]
            uvloop.run(serve(*read_configs(arguments), listener, tls, fork_server))
