"""Text from ids that arrive one at a time."""

from collections.abc import Sequence

from axonal.codecs.tokenizer import Tokenizer

_CONTEXT = 4  # Ids of the prompt, which decide whether the first new word has a space before it.
_INCOMPLETE = "\ufffd"  # What the first bytes of a character decode to.


class Detokenizer:
    """Gives each part of the text once it is certain: no half character, and no stop string.

    Attributes:
        has_stopped: Whether a stop string has been written. The text ends before it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._special = set(tokenizer.special_ids.values())
        # A piece's text depends on the one before it, so the latest that were given are kept.
        self._context = [id for id in prompt if id not in self._special][-_CONTEXT:]
        self._pending: list[int] = []
        self._held = ""
        self.has_stopped = False

    def add(self, id: int, *, is_last: bool) -> str:
        """The text that one more id makes certain, which may be none."""
        self._pending += [] if id in self._special else [id]
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if len(after) > len(before) and (is_last or not after.endswith(_INCOMPLETE)):
            self._held += after[len(before) :]
            self._context, self._pending = self._pending, []
        return self._released(is_last)

    def _released(self, is_last: bool) -> str:
        held = self._held
        if places := [held.index(stop) for stop in self._stops if stop in held]:
            self.has_stopped, self._held = True, ""
            return held[: min(places)]
        may_stop = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in self._stops))
        end = len(held) if is_last else next(may_stop, len(held))
        self._held = held[end:]
        return held[:end]
