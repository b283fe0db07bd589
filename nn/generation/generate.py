"""`generate`: checking the prompts, and the loop from one id to the next."""

import functools
import secrets
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.codecs.text import TextCodec
from axonal.core.errors import ConfigError, DataError, ShapeError
from axonal.core.guidance import guided
from axonal.core.hardware import memory
from axonal.core.options import is_number, whole
from axonal.identity.facts import describe
from axonal.nn import host_arrays
from axonal.nn.execution import fit_scalers, sharing
from axonal.nn.generation.causality_probe import probe_unverified
from axonal.nn.generation.decoder import Decoder
from axonal.nn.generation.sampling import Sampling
from axonal.nn.graph.description import describe_graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.model import Model, check_pair
from axonal.nn.weights import Weights, check_seed, on_device

_MAX_ROWS = 32  # More prompts take turns, which bounds the caches' memory.
_decoders: weakref.WeakKeyDictionary[Model, dict[str, Decoder]] = weakref.WeakKeyDictionary()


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
    stop: int | Iterable[int] | None = None,
    seed: int | None = None,
    max_length: int | None = None,
) -> list[HostArray]:
    """Continue prompts with a causal model, and give the new ids of each.

    Each position is computed once: attention keeps its keys and values, a recurrent layer its
    state, and a causal convolution its latest inputs. A model that is not causal is refused.

    Args:
        model: From `(batch, time)` ids to logits or probabilities, for each position or the last.
        weights: The model's weights.
        ids: A list of prompts of any lengths, without padding.
        steps: The most ids to add to each.
        temperature: 0 takes the likeliest id. Above it, ids are drawn from
            `softmax(logits / temperature)`. By default it is 0, or 1 with `top_k` or `top_p`.
        top_k: Draw only from so many of the likeliest ids.
        top_p: Draw only from the fewest likeliest ids whose probabilities reach this sum.
        stop: An id, or several, that end a sequence. It is the last of that sequence's ids. By
            default those that a pretrained model publishes, and with `()` none.
        seed: With a prompt's place in the list, it decides the draws. Without it, calls differ.
        max_length: The most positions that attention may read. By default, the published length
            or that of the model's input. Past its trained length, a model writes nonsense.
    """
    check_pair("generate", model, weights)
    fit_scalers.require_fitted(model.graph, weights)
    steps = whole("steps", steps)
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    sampling = Sampling(temperature, top_k, top_p)
    seed = secrets.randbits(64) if seed is None else check_seed(seed)
    weights = on_device(weights, model.precision)
    leaves = jax.tree.leaves(weights) or [jax.numpy.zeros(())]
    platform = next(iter(leaves[0].devices())).platform
    with model.precision.scope(), memory.explaining(platform, lambda: "Pass fewer prompts."):
        decoder = _decoder(model, platform)
        prompts = _prompts(decoder, ids, steps)
        text = (schema.text if (schema := schema_of(weights.encoding)) else None) or TextCodec()
        stops = set(text.end_ids) if stop is None else _stops(model, stop)
        length = max(map(len, prompts), default=0) + steps
        longest = text.max_length if max_length is None else whole("max_length", max_length)
        _check_length(model, decoder, length - 1, longest)
        probe_unverified(decoder.causal, model.precision, weights, length)
        generated: list[HostArray] = []
        for first in range(0, len(prompts), _MAX_ROWS):
            batch = prompts[first : first + _MAX_ROWS]
            rngs = [np.random.default_rng([seed, first + row]) for row in range(len(batch))]
            generated += _continue(decoder, weights, batch, steps, stops, sampling, rngs)
    return generated


def _decoder(model: Model, platform: str) -> Decoder:
    graph, precision = model.graph, model.precision
    by_platform = _decoders.setdefault(model, {})
    if platform not in by_platform:
        facts = describe_graph(graph) | {"precision": describe(precision)}
        key = sharing.joined([sharing.by_value(facts)], Decoder, platform)
        by_platform[platform] = sharing.shared(key, lambda: Decoder(graph, precision, platform))
    return by_platform[platform]


def _prompts(decoder: Decoder, ids: Any, steps: int) -> list[HostArray]:
    """The prompts as arrays of valid ids, checked to leave room for `steps` more."""
    causal = decoder.causal
    usage = "ids is a list of prompts, each a list of ids"
    if isinstance(ids, str) or hasattr(ids, "keys") or not isinstance(ids, Iterable):
        raise DataError(f"{usage}, but is {type(ids).__name__}. From a tokenizer, pass its ids.")
    prompts = []
    for number, raw in enumerate(ids):
        if isinstance(raw, str):
            raise DataError(f"{usage}, but prompt {number} is text. Pass it through a tokenizer.")
        prompt = host_arrays.as_numbers(raw, f"prompt {number}")
        if prompt.ndim != 1:
            fix = " For one prompt, pass [ids]." * (prompt.ndim == 0)
            raise ShapeError(f"{usage}, but prompt {number} has shape {prompt.shape}.{fix}")
        if not prompt.size:
            raise DataError(f"prompt {number} is empty. Start it with at least one id.")
        column = {causal.ids.name: prompt[:, None]}
        column |= {
            causal.graph.source(m): np.ones((len(prompt), 1), bool) for m in causal.graph.masks
        }
        checked = decoder.boundary.on_host(column, functools.partial(_within_prompt, number))
        prompts.append(checked[causal.ids.name].ravel())
    longest = max(map(len, prompts), default=0)
    for call in causal.cached:
        # The last new id is never read, and so needs no position.
        if isinstance(call.layer, LearnedPositions) and longest + steps - 1 > call.layer.max_length:
            raise ShapeError(
                f"layer {causal.graph.name(call)!r} has {call.layer.max_length} positions, too few "
                f"for {steps} steps after a prompt of {longest}.\nShorten one or the other."
            )
    return prompts


def _check_length(model: Model, decoder: Decoder, length: int, longest: int | None) -> None:
    """Refuse to let attention read more positions than it was trained on."""
    declared = model.graph.inputs[decoder.causal.ids.name].shape[1]
    if longest is None:
        longest = declared if isinstance(declared, int) else length
    if decoder.attends and length > longest:
        raise ShapeError(
            f"the prompt and the steps take {length} positions, but this model was trained on "
            f"{longest}.\nShorten one or the other, or pass max_length={length} to go on."
        )


def _within_prompt(number: int, name: str) -> host_arrays.Locate:
    return lambda index: f"position {index[0]} of prompt {number}"


def _stops(model: Model, stop: Any) -> set[int]:
    (output,) = model.graph.outputs.values()
    plain = stop.tolist() if hasattr(stop, "tolist") else stop
    stops = list(plain) if isinstance(plain, Iterable) else [plain]
    vocabulary = int(output.shape[-1] or 0)
    if not all(is_number(token, 0, vocabulary - 1, whole=True) for token in stops):
        raise ConfigError(f"stop is an id below {vocabulary}, or a list of them, but is {stop!r}.")
    return set(stops)


def _continue(
    decoder: Decoder,
    weights: Weights,
    prompts: list[HostArray],
    steps: int,
    stops: set[int],
    sampling: Sampling,
    rngs: Sequence[np.random.Generator],
) -> list[HostArray]:
    rows = 1 << (len(prompts) - 1).bit_length()  # So that few sizes compile.
    state = decoder.start(weights, rows, max(map(len, prompts)) + steps - 1)
    scores = state.prefill(prompts + [prompts[0][:1]] * (rows - len(prompts)))
    latest = np.full(rows, prompts[0][0], np.int32)
    generated: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    for step in range(steps):
        for row in active:
            latest[row] = sampling.choose(_finite(scores[row], generated[row]), rngs[row])
            generated[row].append(int(latest[row]))
        active = [row for row in active if generated[row][-1] not in stops]
        if not active or step + 1 == steps:
            break
        # A finished row goes on with a valid id, which the one that it stopped at need not be.
        scores = state.append(np.where(np.isin(range(rows), active), latest, prompts[0][0]))
    return [np.array(ids, np.int32) for ids in generated]


def _finite(scores: HostArray, generated: list[int]) -> HostArray:
    if not np.isfinite(scores.max()):
        raise DataError(
            f"the model's scores are not finite after the new ids {generated[-8:]}.\n"
            "Pass the prompt with all its new ids to model.predict, which names an id that the "
            "model cannot take, or to model.activations."
        )
    return scores
