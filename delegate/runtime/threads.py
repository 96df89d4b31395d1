"""Whether work can go to other threads."""

import threading


def can_start_threads() -> bool:
    """Once the main thread has ended, pools refuse work, though other threads may go on serving."""
    return threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False)
