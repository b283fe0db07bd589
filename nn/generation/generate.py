"""`generate`: new ids for prompts of ids."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from axonal.core.guidance import guided
from axonal.nn.generation.sampling import Sampling
from axonal.nn.generation.writer import Writer
from axonal.nn.model import Model
from axonal.nn.weights import Weights


@guided
def generate(
    model: Model,
    weights: Weights,
    ids: Iterable[Any],
    steps: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1.0,
    no_repeat_ngram: int = 0,
    beams: int = 1,
    length_penalty: float = 1.0,
    stop: int | Iterable[int] | None = None,
    start: int | Sequence[int] | None = None,
    seed: int | None = None,
    max_length: int | None = None,
    logprobs: bool = False,
) -> list[Any]:
    """Continue prompts with a causal model or an encoder-decoder, and give the new ids of each.

    Each position is computed once: attention keeps its keys and values, a recurrent layer its
    state, and a causal convolution its latest inputs. A model that is not causal is refused.
    For strings and chats, use a predictor's `generate`.

    Args:
        model: From `(batch, time)` ids to logits or probabilities, for each position or the last.
            With further inputs it is an encoder-decoder, and what depends on them alone runs once.
        weights: The model's weights.
        ids: A list of prompts of any lengths, without padding. For an encoder-decoder, each is one
            example of the encoder's input, or a dict of its inputs.
        steps: The most ids to add to each.
        temperature: 0 takes the likeliest id. Above it, ids are drawn from
            `softmax(logits / temperature)`. By default it is 0, or 1 with `top_k` or `top_p`.
        top_k: Draw only from so many of the likeliest ids.
        top_p: Draw only from the fewest likeliest ids whose probabilities reach this sum.
        repetition_penalty: Divides the logit of each id that has occurred, in the prompt too. A
            negative logit is multiplied.
        no_repeat_ngram: No run of so many ids may occur twice.
        beams: Above 1, the width of a beam search, which draws nothing.
        length_penalty: A beam's log-probability is divided by its length to this power.
        stop: An id, or several, that end a sequence. It is the last of that sequence's ids. By
            default those that a pretrained model publishes, and with `()` none.
        start: The id, or ids, from which an encoder-decoder writes. By default the published one.
        seed: With a prompt's place in the list, it decides the draws. Without it, calls differ.
        max_length: The most positions that attention may read. By default, the published length
            or that of the model's input. Past its trained length, a model writes nonsense.
        logprobs: Give a pair for each prompt: the new ids, and the log-probability of each under
            the model, before any of these options.
    """
    writer = Writer(model, weights)
    sampling = Sampling(
        temperature, top_k, top_p, repetition_penalty, no_repeat_ngram, beams, length_penalty
    )
    grown = writer.write(
        ids, steps, sampling, stop=stop, start=start, seed=seed, max_length=max_length
    )
    finished = sorted((each for each in grown if each.finish_reason), key=lambda each: each.number)
    pairs = [(np.array(e.ids, np.int32), np.array(e.logprobs, np.float32)) for e in finished]
    return pairs if logprobs else [new_ids for new_ids, _ in pairs]
