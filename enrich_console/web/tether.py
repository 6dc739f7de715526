"""Runs a command, and ends it and whatever it started once our stdin closes, as it does even if the console is killed.

A process of its own, because the command runs the user's code, which may never let another thread have a turn.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

# Time for the command to hand its permits back, which would otherwise be lost to the fleet until its lease ends.
GRACE_S = 2


def main() -> None:
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)

    def send(number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(command.pid, number)

    def end_with_stdin() -> None:
        os.read(0, 1)
        send(signal.SIGINT)
        time.sleep(GRACE_S)
        send(signal.SIGKILL)

    threading.Thread(target=end_with_stdin, daemon=True).start()
    code = command.wait()
    send(signal.SIGKILL)
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
