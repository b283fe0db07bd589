"""Reading ahead in a background thread."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from axonal.core.options import whole

T = TypeVar("T")


@contextmanager
def prefetch(iterator: Iterable[T], depth: int = 2) -> Iterator[Iterator[T]]:
    """Give an iterator that a background thread keeps up to `depth` items ahead.

    An error is raised to the consumer after the items that came before it. Leaving the block
    waits for the item in the making, closes `iterator` and ends the thread.
    """
    depth = whole("the prefetch depth", depth)
    items = iter(iterator)
    ready: deque[T] = deque()
    errors: list[BaseException] = []
    changed = threading.Condition()
    stopped = finished = False

    def fill() -> None:
        nonlocal finished
        try:
            try:
                for item in items:
                    with changed:
                        ready.append(item)
                        changed.notify_all()
                        changed.wait_for(lambda: stopped or len(ready) < depth)
                        if stopped:
                            break
            finally:
                if close := getattr(items, "close", None):
                    close()
        except BaseException as error:
            errors.append(error)
        with changed:
            finished = True
            changed.notify_all()

    def drain() -> Iterator[T]:
        while True:
            with changed:
                while not (ready or finished):
                    changed.wait(0.1)  # An endless wait ignores Ctrl-C on some systems.
                if not ready:
                    break
                item = ready.popleft()
                changed.notify_all()
            yield item
        if errors:
            raise errors.pop()

    thread = threading.Thread(target=fill, name="axonal-prefetch", daemon=True)
    thread.start()
    join_timeout = None
    try:
        yield drain()
    except KeyboardInterrupt:
        join_timeout = 1.0  # A source that hangs must not hold up Ctrl-C.
        raise
    finally:
        with changed:
            stopped = True
            changed.notify_all()
        thread.join(join_timeout)
