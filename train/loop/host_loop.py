"""The host side of `fit`: epochs, validation and events around the device loop."""

from contextlib import ExitStack

from axonal.train.display.bar import Display
from axonal.train.loop.dispatch import Dispatcher
from axonal.train.loop.feed import Chunk
from axonal.train.loop.interrupts import Interrupts
from axonal.train.loop.live_run import LiveRun, Unhealthy
from axonal.train.run import Run, remember


class HostLoop:
    """The order of things in one call of `fit`. It runs inside the policy's scope."""

    def __init__(self, run: LiveRun, handlers: Dispatcher, display: Display, epochs: int) -> None:
        self._run, self._handlers, self._display, self._epochs = run, handlers, display, epochs
        self._interrupts = Interrupts(terminate=handlers.saves)

    def fit(self) -> Run:
        """Train until `epochs` are complete or a handler stops the run."""
        run = self._run
        remember(None)
        try:
            with self._interrupts, ExitStack() as closing, run.hosts.together():
                for name in reversed(self._handlers.listeners["close"]):
                    closing.callback(self._handlers.announce, "close", [name])
                closing.callback(self._display.close)
                self._all_epochs()
        except BaseException:
            # A host that has failed cannot gather the state from the others.
            if run.has_state and run.progress.step and run.hosts.count == 1:
                remember(run.result())
            raise
        return run.result()

    def _all_epochs(self) -> None:
        run = self._run
        self._handlers.announce("run_start")
        self._handlers.start_periods()
        try:
            while run.progress.epoch < self._epochs and not run.stopping:
                self._epoch()
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # A second signal may have interrupted a call to the device, which loses the state.
            if run.has_state and run.hosts.all_raise(interrupt):
                interrupt.run = run.result()  # type: ignore[union-attr]
                self._display.close()
                with self._interrupts.held():  # Launchers often signal twice.
                    self._handlers.announce("interrupt")
            raise
        self._display.close()
        with self._interrupts.held():
            self._handlers.announce("run_end")

    def _epoch(self) -> None:
        run, progress = self._run, self._run.progress
        if not progress.in_epoch:
            with self._interrupts.held():
                progress.in_epoch = True
                self._handlers.announce("epoch_start")
        self._display.start_epoch()
        try:
            self._chunks()
        except Unhealthy as failure:
            raise run.diverged(failure.call) from None
        if run.stopping:
            return
        with self._interrupts.held():
            run.flush()
        logs = run.final_logs() | run.validate()
        logs |= progress.last_of_steps(self._handlers.setup.added_names)
        with self._interrupts.held():
            progress.end_epoch(logs)
            self._display.end_epoch(progress.epoch - 1, logs)
            self._handlers.announce("epoch_end")

    def _chunks(self) -> None:
        run, progress = self._run, self._run.progress
        with run.feed.epoch(progress.epoch, progress.batch) as chunks:
            try:
                while self._goes_on() and (chunk := next(chunks, None)):
                    self._chunk(chunk)
            finally:
                with self._interrupts.held():
                    run.wait()
        self._display.advance(progress.epoch, progress.batch, 0, run.received_logs)

    def _chunk(self, chunk: Chunk) -> None:
        run, progress = self._run, self._run.progress
        with self._display.untimed():
            loop = run.compiled(chunk)
        start = chunk.start
        while start < chunk.stop and self._goes_on():
            stop = min(chunk.stop, start + self._handlers.steps_until_due(loop))
            with self._interrupts.held():
                run.train(loop, chunk, start, stop)
                self._display.advance(
                    progress.epoch, progress.batch, stop - start, run.received_logs
                )
                if due := self._handlers.take_due():
                    run.wait()
                    with self._display.aside():
                        self._handlers.announce("step", due)
            start = stop

    def _goes_on(self) -> bool:
        return not (self._run.stopping or self._run.progress.stop_epoch)
