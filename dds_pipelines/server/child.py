"""Runs a module as a service that ends with its supervisor, even one that was killed outright."""

import os
import runpy
import signal
import sys
import threading
import time

GRACE_SECONDS = 15
# When this service started, in seconds since 1970.
STARTED_VARIABLE = "DDS_SERVICE_STARTED"


def _end_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    lifeline = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    # A shell starts background commands with Ctrl-C ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_end_with_supervisor, args=[lifeline], daemon=True).start()
    os.environ[STARTED_VARIABLE] = str(time.time())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
