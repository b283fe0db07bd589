"""A chat as ids, through the model's own template in Jinja's sandbox."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from axonal.codecs.column import Array
from axonal.codecs.tokenizer import Tokenizer
from axonal.core.errors import AxonalError, ConfigError, DataError, brief
from axonal.core.extras import require

Message = Mapping[str, Any]
Chat = Sequence[Message]

_ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", _ASSISTANT, "tool")
_FORM = "{'role': 'user', 'content': '...'}"
_HIDDEN = secrets.token_hex(12)  # Around a special token's id, where a message spells it.
_STAND_IN = "\ufdd0"  # Unicode never assigns it.
# The tag by which some templates mark the assistant's turns, which are found without it here.
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def checked(chat: object, where: str) -> Chat:
    """A list of messages, without their null fields, or an error that says `where` it is."""
    messages = chat.tolist() if isinstance(chat, np.ndarray) else chat
    if not (isinstance(messages, list | tuple) and messages):
        raise DataError(f"{where} must be a list of messages like {_FORM}, got {chat!r:.80}.")
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        has_content = isinstance(fields.get("content"), str) or fields.get("tool_calls")
        if fields.get("role") not in _ROLES or not has_content:
            raise DataError(
                f"{where} has the message {message!r:.100}.\nEach must be like {_FORM}, where the "
                f"content is text and the role one of {', '.join(_ROLES)}."
            )
    return [{"content": ""} | {k: v for k, v in m.items() if v is not None} for m in messages]


class ChatTemplate:
    """A tokenizer's chat template. Special tokens that a message spells stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.settings.get("chat_template")
        if not isinstance(source, str):
            raise ConfigError(
                "this model has no chat template, so it takes plain text and not messages.\n"
                "For chats, load a chat model. Its name often ends in -Instruct."
            )
        self._tokenizer, self._source = tokenizer, source
        self._names = {id: name for name, id in tokenizer.special_ids.items()}

    def prompt(self, chat: Chat) -> Array:
        """The ids after which the model writes the assistant's next turn.

        If the last message is the assistant's, the model goes on with that one.
        """
        if chat[-1]["role"] != _ASSISTANT:
            return self._ids(self._render(chat, opens_turn=True))
        text = self._render(chat)
        return self._ids(text[: self._content(chat, len(chat) - 1, text)[1]])

    def example(self, chat: Chat) -> tuple[Array, Array]:
        """A whole chat's ids, and which of them the assistant writes, with each turn's end."""
        text = self._render(chat)
        (tokens,) = self._tokenizer.encode([text], framed=False)
        ids, (starts, ends) = tokens.ids, tokens.spans.T
        is_written = np.zeros(len(ids), bool)
        for turn in (
            n for n, m in enumerate(chat) if m["role"] == _ASSISTANT and m.get("weight", 1)
        ):
            start, end = self._content(chat, turn, text)
            opening = self._render(chat[:turn], opens_turn=True) if turn else None
            start = min(start, len(opening)) if opening and text.startswith(opening) else start
            after = (n for n in np.flatnonzero(starts >= end) if text[starts[n] : ends[n]].strip())
            closing = next(after, None)
            end = ends[closing] if closing is not None and ids[closing] in self._names else end
            is_written |= ((starts >= start) | (ends > start)) & (starts < end)
        return ids, is_written

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The special token that ends the assistant's turn, if there is one."""
        chat = [{"role": role, "content": "a"} for role in ("user", _ASSISTANT)]
        ids, is_written = self.example(chat)
        return [id for id in ids[is_written][-1:].tolist() if id in self._names]

    def _ids(self, text: str) -> Array:
        return next(self._tokenizer.encode([text], framed=False)).ids

    def _content(self, chat: Chat, turn: int, text: str) -> tuple[int, int]:
        """Where a message lies in the chat's text: the part that changes when it is replaced."""
        other = [
            *chat[:turn],
            {"role": chat[turn]["role"], "content": _STAND_IN},
            *chat[turn + 1 :],
        ]
        replaced = self._render(other)
        start = _common_start(text, replaced)
        return start, len(text) - _common_start(text[start:][::-1], replaced[start:][::-1])

    def _render(self, chat: Chat, *, opens_turn: bool = False) -> str:
        """The text of a chat, in which only the template's own special tokens are live."""
        if "tool_calls" not in self._source and any(m.get("tool_calls") for m in chat):
            raise DataError("this chat has tool_calls, which the model's template would leave out.")
        settings = self._tokenizer.settings
        named = {key: name for key, name in settings.items() if key.endswith("_token")}
        try:
            text = _compiled(self._source).render(
                messages=self._hide(chat), add_generation_prompt=opens_turn, tools=None, **named
            )
        except AxonalError:
            raise
        except Exception as error:
            raise DataError(
                f"the model's chat template fails on this chat: {brief(error)}"
            ) from None
        text = self._tokenizer.with_live_specials(text)
        return re.sub(rf"{_HIDDEN}(\d+){_HIDDEN}", lambda match: self._names[int(match[1])], text)

    def _hide(self, value: Any) -> Any:
        """Messages in whose strings no special token is spelt."""
        if isinstance(value, str):
            ids, pattern = self._tokenizer.special_ids, self._tokenizer.special_pattern
            return pattern.sub(lambda match: f"{_HIDDEN}{ids[match[0]]}{_HIDDEN}", value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return (
            list(map(self._hide, value)) if isinstance(value, list | tuple | np.ndarray) else value
        )


def _common_start(first: str, second: str) -> int:
    """How many of their first characters two texts share."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@functools.lru_cache(8)
def _compiled(source: str) -> Any:
    """A template, with the options and functions that `transformers` gives it."""
    environment = require("jinja2.sandbox", "text").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    )


def _refuse(reason: object) -> NoReturn:
    raise DataError(f"the model's chat template refuses this chat: {reason!r:.300}")
