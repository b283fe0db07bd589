"""What the processes of a run tell each other between calls to the devices.

Every message goes through one collective of one shape. A host that fails therefore sends its error
in place of whatever the others expect next, and nobody is left waiting.
"""

import json
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import jax
import numpy as np

from axonal.core import errors
from axonal.core.errors import AxonalError, DeviceError, brief, listing
from axonal.core.hardware.devices import Device
from axonal.core.hardware.mesh import Mesh

T = TypeVar("T")

_HEADER = 8  # The bytes that hold a packet's length.
_PACKET_BYTES = 1024
_LOST = (
    "If another host has died, start the job again; fit(resume=...) continues from its checkpoint."
)


class Hosts:
    """The processes of a run. This base is a single one, which has nobody to wait for.

    Each method is collective: every process must call it, in the same order.
    """

    index, count = 0, 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes logs."""
        return self.index == 0

    @property
    def share(self) -> tuple[int, int] | None:
        """With several, `(this host, hosts)`: the part of each batch that this process reads."""
        return (self.index, self.count) if self.count > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every host's value, as JSON carries it."""
        return [value]

    def least(self, number: int) -> int:
        """The least of the hosts' numbers, such as the steps of the next call."""
        return min(self.gather(number))

    def all(self, condition: bool) -> bool:
        """Whether a condition holds on every host."""
        return all(self.gather(bool(condition)))

    def together(self) -> AbstractContextManager[None]:
        """A stretch in which an error or a signal on one host reaches all at the same point."""
        return nullcontext()

    def all_raise(self, error: BaseException) -> bool:
        """Whether every host has caught an error of this kind, so that they can act together."""
        return True


class SeveralHosts(Hosts):
    """The processes that own a mesh's devices, which are in the order of their processes."""

    def __init__(self, mesh: Mesh, devices: Sequence[Device]) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        owned = np.bincount([device.process_index for device in devices], minlength=self.count)
        if len(set(owned)) > 1:
            raise DeviceError(
                f"device= must take as many devices from each host, but takes {listing(owned)}.\n"
                'Pass device="all" on hosts that are alike, or only devices of this host.'
            )
        self._mesh = mesh
        self._replicate = jax.jit(lambda rows: rows, out_shardings=mesh.whole)
        self._handlers: dict[int, Any] = {}  # Those that `together` has replaced, by signal.
        self._signal = 0
        self._interrupted = False
        self._error: BaseException | None = None  # One that the other hosts need not be sent.

    def gather(self, value: T) -> list[T]:
        """Also raises if a host has failed, and delivers a signal that any one has received."""
        messages = self._exchange({"value": value, "signal": self._signal})
        for host, message in enumerate(messages):
            if "error" in message:
                kind = getattr(errors, message["kind"], DeviceError)
                self._error = kind(f"host {host} failed, so this one stops too: {message['error']}")
                raise self._error
        number = max(message["signal"] for message in messages)
        # Deliver it once: a launcher signals every host, and a signal that arrives later on
        # another host must not interrupt the last checkpoint.
        if number in self._handlers and not self._interrupted:
            self._interrupted = True
            self._handlers[number](number, None)
        return [message["value"] for message in messages]

    @contextmanager
    def together(self) -> Iterator[None]:
        outer, self._handlers = self._handlers, {}
        if not outer:
            self._signal, self._interrupted, self._error = 0, False, None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, partial(self._defer, handler))
        try:
            yield
            self.gather(None)  # Wait for the others, and raise if one has failed.
        except BaseException as error:
            self._report(error)
            raise
        finally:
            for signum, handler in self._handlers.items():
                signal.signal(signum, handler)
            self._handlers = outer

    def all_raise(self, error: BaseException) -> bool:
        """A host that is elsewhere gets this error in place of its next message, and fails."""
        alike = len({message.get("kind") for message in self._report(error)}) == 1
        if alike:
            self._error = None
        return alike

    def _defer(
        self,
        handler: Callable[[int, FrameType | None], object],
        number: int,
        frame: FrameType | None,
    ) -> None:
        if self._interrupted and frame is None:
            # Called by `gather` in a nested `together`, for a signal that every host has seen.
            handler(number, frame)
            return
        self._signal = number
        # A second signal ends the process, even inside a collective, where Python cannot act.
        signal.signal(number, signal.SIG_DFL)

    def _report(self, error: BaseException) -> list[dict[str, Any]]:
        """Send this host's error to the others, unless they know of one. Gives their messages."""
        earlier, self._error = self._error, error
        if earlier is not None:
            return []
        if isinstance(error, jax.errors.JaxRuntimeError):
            # The other hosts may be blocked in the same failed call, so send them nothing.
            error.add_note(_LOST)
            return []
        text = str(error) if isinstance(error, AxonalError) else brief(error)
        try:
            return self._exchange({"kind": type(error).__name__, "error": text})
        except DeviceError:
            return []

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        body = json.dumps(message, default=lambda array: np.asarray(array).tolist()).encode()
        packet = len(body).to_bytes(_HEADER) + body
        packets = self._all_gather(packet, _PACKET_BYTES)
        ends = [_HEADER + int.from_bytes(packet[:_HEADER]) for packet in packets]
        if max(ends) > _PACKET_BYTES:
            packets = self._all_gather(packet, 1 << max(ends).bit_length())
        return [json.loads(packet[_HEADER:end]) for packet, end in zip(packets, ends, strict=True)]

    def _all_gather(self, packet: bytes, size: int) -> list[bytes]:
        mesh, row = self._mesh, np.frombuffer(packet[:size].ljust(size), np.uint8)[None]
        rows = jax.make_array_from_callback((mesh.size, size), mesh.along(0), lambda _: row)
        try:
            gathered = np.asarray(self._replicate(rows))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._error = DeviceError(f"lost contact with another host ({brief(error)})\n{_LOST}")
            raise self._error from None
        return [row.tobytes() for row in gathered[:: mesh.size // self.count]]
