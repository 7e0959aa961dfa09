"""Child processes that cannot be left behind."""

import os
import signal
import threading


def end_with_parent() -> None:
    """Terminate when standard input closes. The system closes a parent's pipe however the parent ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
