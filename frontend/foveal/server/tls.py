"""Read the certificate and key of `--ssl-certfile` and `--ssl-keyfile`."""

import ssl
from typing import NoReturn

from foveal.errors import StartError


def tls_context(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    """`None` for plain HTTP. The certificate's file may hold the key too."""
    if certfile is None:
        if keyfile is not None:
            raise StartError("--ssl-keyfile needs its certificate; give --ssl-certfile")
        return None
    given = f"--ssl-certfile {certfile}" + (f" and --ssl-keyfile {keyfile}" if keyfile else "")

    def refuse_password() -> NoReturn:  # OpenSSL would wait for one on the terminal
        raise StartError(f"{given}: the key has a password; remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        is_foreign = error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        problem = "the key is another certificate's" if is_foreign else "a certificate or a key is missing"
        raise StartError(f"{given}: {problem}; give a certificate and its key, both in PEM") from error
    except OSError as error:
        raise StartError(f"{given}: cannot read a file: {error.strerror}") from error
    return context
