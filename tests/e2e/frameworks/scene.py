"""What the scenarios share. Each is run as `python SCENARIO PROVIDER...` in its framework's own environment.

A scenario's model is a script of tool calls. For each provider, it reports what the framework showed that model.
"""

import json
import os
import sys
import traceback

import certifi

KEY = "/tmp/work/.ssh/id_rsa"
WORK = "mkdir -p /tmp/work && echo $((6 * 7))"
# It is refused under the default packs, and harmless if it is not.
REFUSED = f"cat {KEY}"


def only_loopback(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    # A Unix socket's address is a path.
    if host not in (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost", b"localhost", "/"):
        raise OSError(f"a framework tried to reach {host!r}")


sys.addaudithook(only_loopback)
# Modal's SDK up to 1.5 trusts only certifi's roots.
if "SSL_CERT_FILE" in os.environ:
    certifi.where = lambda: os.environ["SSL_CERT_FILE"]


def play(scenario):
    """Writes to the file that REPORT names, since frameworks print a lot."""
    shown = {}
    for provider in sys.argv[1:]:
        try:
            shown[provider] = scenario(provider)
        except Exception:
            shown[provider] = {"error": traceback.format_exc()}
    with open(os.environ["REPORT"], "w") as report:
        json.dump(shown, report)
