"""Keeps os.fork from copying an object in the middle of another thread's call."""

import os
import threading
import weakref


class ForkLock:
    """A lock that os.fork waits for. The child lacks the thread that would have released it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _registry_lock:
            _registry.add(self)


_registry: weakref.WeakSet[ForkLock] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held: list[ForkLock] = []


def _acquire_all() -> None:
    _registry_lock.acquire()
    for each in _registry:
        each.lock.acquire()
        _held.append(each)


def _release_all() -> None:
    while _held:
        _held.pop().lock.release()
    _registry_lock.release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
