"""What the processes of a run tell each other between calls to the devices.

Every message goes through one collective of one shape. A host that fails therefore sends its error
in place of whatever the others expect next, and nobody is left waiting.
"""

import json
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from axonal import errors
from axonal.devices import Device
from axonal.errors import AxonalError, DeviceError, brief, listing
from axonal.mesh import Mesh

_HEADER, _BYTES = 8, 1024
_LOST = (
    "If another host has died, start the job again; fit(resume=...) continues from its checkpoint."
)


class Hosts:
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
        self._spread = jax.jit(lambda rows: rows, out_shardings=mesh.whole)
        self._previous: dict[int, Any] = {}
        self._signal, self._interrupted = 0, False
        self._known: BaseException | None = None

    def gather(self, value: Any) -> list[Any]:
        """Every host's JSON value. It raises if one has failed, and delivers any one's signal."""
        messages = self._exchange({"value": value, "signal": self._signal})
        for host, message in enumerate(messages):
            if "error" in message:
                kind = getattr(errors, message["kind"], DeviceError)
                self._known = kind(f"host {host} failed, so this one stops too: {message['error']}")
                raise self._known
        number = max(message["signal"] for message in messages)
        # A launcher signals every host, and the late ones must not break into the last checkpoint.
        if number in self._previous and not self._interrupted:
            self._interrupted = True
            self._previous[number](number, None)
        return [message["value"] for message in messages]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A stretch in which an error or a signal on one host reaches all at the same point."""
        outer, self._previous = self._previous, {}
        if not outer:
            self._signal, self._interrupted, self._known = 0, False, None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, partial(self._note, handler))
        try:
            yield
            self.gather(None)
        except BaseException as error:
            self._report(error)
            raise
        finally:
            for taken, handler in self._previous.items():
                signal.signal(taken, handler)
            self._previous = outer

    def all_raise(self, error: BaseException) -> bool:
        """Whether every host has come here with an error of this kind. Any other now fails."""
        alike = len({message.get("kind") for message in self._report(error)}) == 1
        if alike:
            self._known = None
        return alike

    def _note(self, handler: Any, number: int, frame: Any) -> None:
        if self._interrupted and frame is None:
            # Not a new signal: an inner stretch is handing on the one that all have agreed on.
            handler(number, frame)
            return
        self._signal = number
        # A second signal ends the process, even inside a collective, where Python cannot act.
        signal.signal(number, signal.SIG_DFL)

    def _report(self, error: BaseException) -> list[dict[str, Any]]:
        known, self._known = self._known, error
        if known is not None:
            return []
        if isinstance(error, jax.errors.JaxRuntimeError):
            # The others may be inside the call that failed here, where no message reaches them.
            error.add_note(_LOST)
            return []
        text = str(error) if isinstance(error, AxonalError) else brief(error)
        try:
            return self._exchange({"kind": type(error).__name__, "error": text})
        except DeviceError:
            return []

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        body = json.dumps(message, default=_plain).encode()
        packet = len(body).to_bytes(_HEADER) + body
        packets = self._all_gather(packet, _BYTES)
        ends = [_HEADER + int.from_bytes(packet[:_HEADER]) for packet in packets]
        if max(ends) > _BYTES:
            packets = self._all_gather(packet, 1 << max(ends).bit_length())
        return [json.loads(packet[_HEADER:end]) for packet, end in zip(packets, ends, strict=True)]

    def _all_gather(self, packet: bytes, size: int) -> list[bytes]:
        mesh, row = self._mesh, np.frombuffer(packet[:size].ljust(size), np.uint8)[None]
        rows = jax.make_array_from_callback((mesh.size, size), mesh.along(0), lambda _: row)
        try:
            found = np.asarray(self._spread(rows))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._known = DeviceError(f"lost contact with another host ({brief(error)})\n{_LOST}")
            raise self._known from None
        return [row.tobytes() for row in found[:: mesh.size // self.count]]


def _plain(value: Any) -> Any:
    return np.asarray(value).tolist()
