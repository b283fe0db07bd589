"""A language model's text for prompts and chats."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from axonal import nn
from axonal.codecs import chat
from axonal.codecs.detokenizer import Detokenizer
from axonal.codecs.text import TextCodec, warn_of_cuts
from axonal.core import frames
from axonal.core.errors import ConfigError, DataError, listing, unknown, warn
from axonal.nn.generation.sampling import Sampling
from axonal.nn.generation.search import Continuation
from axonal.nn.generation.writer import Writer
from axonal.nn.host_arrays import HostArray

_STEPS = 256
_SAMPLING = [field.name for field in dataclasses.fields(Sampling)]
OPTIONS = ("steps", "stop", "seed", *_SAMPLING)
_DRAWING = ("temperature", "top_k", "top_p")
_PUBLISHED_NAMES = {
    "max_new_tokens": "steps",
    "stop_strings": "stop",
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    **{name: name for name in ("repetition_penalty", "length_penalty", *_DRAWING)},
}
_OTHERS_NAMES = _PUBLISHED_NAMES | {
    "max_tokens": "steps",
    "max_length": "steps",
    "do_sample": "temperature",
}
# What is applied elsewhere, or only tells transformers how to run.
_NO_OPTIONS = """
    do_sample max_length transformers_version use_cache cache_implementation output_attentions
    output_hidden_states eos_token_id bos_token_id pad_token_id decoder_start_token_id
"""


class Completion(str):
    """A generated text, with the tokens that it was made of.

    Attributes:
        ids: The new tokens, with any that ended it.
        logprobs: The log-probability of each under the model, before any option.
        finish_reason: "stop" at an end token or a stop string, and "length" if the steps ran out.
        prompt_tokens: The number of tokens that the model read.
    """

    ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None
    prompt_tokens: int


def is_one_prompt(value: object) -> bool:
    """Whether this is a string or a chat, and not a list of them."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(value, str) or isinstance(first, Mapping)


def as_list(prompts: Any) -> list[Any]:
    """Several prompts, as from a list, an array or a series."""
    if (
        not isinstance(prompts, Iterable)
        or isinstance(prompts, Mapping)
        or frames.is_frame(prompts)
    ):
        raise DataError(
            f"expected a string, a list of messages, or a list of either, got {prompts!r:.60}."
        )
    return list(prompts)


class Completer:
    """Writes text with a model whose encoding has this codec."""

    def __init__(self, model: nn.Model, weights: nn.Weights, text: TextCodec) -> None:
        self._text, self._tokenizer = text, text.required_tokenizer
        self._writer = Writer(model, weights)
        known = {*_PUBLISHED_NAMES, *_NO_OPTIONS.split()}
        used = (key for key, value in text.generation.items() if value and key[0] != "_")
        if others := [key for key in used if key not in known]:
            warn(f"Axonal does not apply this model's settings for generating: {listing(others)}.")

    def complete(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> list[Completion]:
        """The text for each prompt."""
        ids = self._prompt_ids(prompts, quiet=options.get("quiet", False))
        pieces: list[list[str]] = [[] for _ in prompts]
        finished = {}
        for each, piece in self._pieces(prompts, ids, options):
            pieces[each.number].append(piece)
            finished[each.number] = each
        completions = [Completion("".join(parts)) for parts in pieces]
        for number, completion in enumerate(completions):
            completion.ids, completion.logprobs = finished[number].ids, finished[number].logprobs
            completion.finish_reason = finished[number].finish_reason
            completion.prompt_tokens = len(ids[number])
        return completions

    def stream(self, prompt: object, options: Mapping[str, Any]) -> Iterator[str]:
        """The text for one prompt, in pieces."""
        ids = self._prompt_ids([prompt], quiet=options.get("quiet", False))
        return (piece for _, piece in self._pieces([prompt], ids, options) if piece)

    def _pieces(
        self, prompts: Sequence[Any], ids: list[HostArray], given: Mapping[str, Any]
    ) -> Iterator[tuple[Continuation, str]]:
        """Check the options now, and give each continuation with the text that it has gained."""
        options = self._options(given)
        stops = _stop_strings(options.get("stop", ()))
        are_chats = [not isinstance(prompt, str) for prompt in prompts]
        grown = self._writer.write(
            ids,
            options.get("steps", self._default_steps(ids)),
            Sampling(**{name: options[name] for name in _SAMPLING if name in options}),
            stop=[*self._text.end_ids, *(self._template.end_ids if any(are_chats) else ())],
            seed=options.get("seed"),
        )
        # Only a plain prompt is part of the text that follows it.
        contexts: list[list[int]] = [
            [] if is_chat or self._text.start_id is not None else prompt.tolist()
            for prompt, is_chat in zip(ids, are_chats, strict=True)
        ]
        return _decoded(grown, [Detokenizer(self._tokenizer, c, stops) for c in contexts])

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The user's options, over those of the published ones that do not contradict them."""
        for name in given.keys() - {*OPTIONS, "quiet"}:
            if ours := _OTHERS_NAMES.get(name):
                raise ConfigError(f"there is no option {name}=. Use {ours}=.")
            raise ConfigError(unknown("option", name, OPTIONS))
        chosen = {name: value for name, value in given.items() if value is not None}
        published = self._text.generation
        defaults = {
            new: published[old] for old, new in _PUBLISHED_NAMES.items() if old in published
        }
        if any(chosen.get(name) for name in _DRAWING) or published.get("do_sample"):
            defaults.pop("beams", None)
        if published.get("do_sample") and chosen.get("beams", 1) == 1:
            defaults = {"temperature": 1.0, **defaults, "top_k": defaults.get("top_k") or None}
        else:
            defaults = {name: value for name, value in defaults.items() if name not in _DRAWING}
        return defaults | chosen

    def _default_steps(self, prompts: Sequence[HostArray]) -> int:
        """The usual number, or as many as the model has room for."""
        longest = self._text.max_length if self._text.start_id is None else None
        room = longest - max(map(len, prompts), default=0) + 1 if longest else _STEPS
        return max(1, min(_STEPS, room))

    def _prompt_ids(self, prompts: Sequence[Any], *, quiet: bool) -> list[HostArray]:
        text, ids, cut = self._text, [], []
        # An encoder's input is cut, like a classifier's. A prompt's end is what is continued.
        longest = None if text.start_id is None else text.max_length
        for number, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                (tokens,) = self._tokenizer.encode([prompt], longest)
                cut += [] if tokens.kept is None else [number]
                ids.append(tokens.ids if len(tokens.ids) else self._first_ids())
            else:
                messages = chat.checked(prompt, f"prompt {number}, which is no string,")
                ids.append(self._template.prompt(messages))
            if text.max_length and len(ids[-1]) > text.max_length:
                raise DataError(
                    f"prompt {number} has {len(ids[-1]):,} tokens, and this model reads at most "
                    f"{text.max_length:,}.\nShorten it."
                )
        warn_of_cuts([] if quiet else cut, len(prompts), longest)
        return ids

    def _first_ids(self) -> HostArray:
        """What an empty prompt starts from."""
        first = self._text.generation.get("bos_token_id")
        return np.array(self._text.end_ids[:1] if first is None else [first], np.int32)

    @cached_property
    def _template(self) -> chat.ChatTemplate:
        return chat.ChatTemplate(self._tokenizer)


def _decoded(
    grown: Iterator[Continuation], decoders: Sequence[Detokenizer]
) -> Iterator[tuple[Continuation, str]]:
    """Each continuation with its new text. One that writes a stop string is ended."""
    counts = [0] * len(decoders)
    for each in grown:
        decoder, text = decoders[each.number], ""
        # A beam arrives whole.
        while counts[each.number] < len(each.ids) and not decoder.has_stopped:
            counts[each.number] += 1
            count = counts[each.number]
            is_last = bool(each.finish_reason) and count == len(each.ids)
            text += decoder.add(each.ids[count - 1], is_last=is_last)
        if decoder.has_stopped:
            del each.ids[counts[each.number] :], each.logprobs[counts[each.number] :]
            each.finish_reason = "stop"
        yield each, text


def _stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stops, list | tuple) and all(isinstance(s, str) and s for s in stops)):
        raise ConfigError(
            f"stop is a string that is not empty, or a list of them, got {stop!r:.60}."
        )
    return list(stops)
