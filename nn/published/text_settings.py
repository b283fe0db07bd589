"""What a published text model's files say of its texts."""

from typing import Any

from axonal.codecs.text import TYPES, Task, TextCodec
from axonal.codecs.tokenizer import Tokenizer
from axonal.nn.graph.graph import Graph
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.published import hub, sentences, tokenizer_files
from axonal.nn.published.assembly import POOLED_TASKS
from axonal.nn.published.config import Config

_NO_LIMIT = 10**9  # A tokenizer without a limit publishes a larger number.
# What older models keep in config.json, in place of generation_config.json.
_GENERATION = """
    eos_token_id bos_token_id pad_token_id decoder_start_token_id do_sample temperature top_k top_p
    num_beams length_penalty repetition_penalty no_repeat_ngram_size
"""
_RERANKER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")


def read(
    source: hub.Repository, config: Config, body: Graph, task: Task, *, packs: bool
) -> TextCodec:
    """The codec of a model whose family built this graph."""
    is_pooled = task in POOLED_TASKS
    sentence = sentences.read(source) if is_pooled else sentences.SentenceSettings(pooling=())
    kind = config.get("model_type", "")
    tokenizer = tokenizer_files.read(source, kind, lower_case=sentence.lower_case)
    generation = _generation(source, config) if task == "generation" else {}
    settings = Config(generation, f"the {hub.GENERATION} of {source.name}")
    is_encoder_decoder = task == "generation" and kind == "t5"
    takes_pairs = task == "similarity" or any(map(config.raw, _RERANKER_SETTINGS))
    trained = _trained_length(config, body)
    # A language model's tokenizer often names a length that has nothing to do with the model's.
    read = None if task == "generation" and trained else sentence.max_length or _limit(tokenizer)
    return TextCodec(
        _end_ids(settings),
        min(filter(None, (trained, read)), default=None),
        tokenizer,
        task,
        settings.get("decoder_start_token_id", 0) if is_encoder_decoder else None,
        generation,
        positions=trained,
        has_types=TYPES in body.inputs and config.get("type_vocab_size", 2) > 1,
        packs=packs,
        pooling=sentence.pooling,
        normalizes=sentence.normalizes,
        prefix=sentence.prefix,
        column=["text", "text_pair"] if takes_pairs and task != "embedding" else None,
    )


def _generation(source: hub.Repository, config: Config) -> dict[str, Any]:
    """The defaults of generating, as `transformers` finds them."""
    older = {key: config.raw(key) for key in _GENERATION.split()}
    published = source.json(hub.GENERATION)
    ids = {key: value for key, value in older.items() if key.endswith("_id")}
    layers = (older,) if published is None else (ids, published)
    return {key: value for each in layers for key, value in each.items() if value is not None}


def _end_ids(settings: Config) -> list[int]:
    ends = settings.raw("eos_token_id")
    listed = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not all(type(id) is int for id in listed):
        settings.refuse("eos_token_id", "It must be an id, or a list of them.")
    return listed


def _trained_length(config: Config, body: Graph) -> int | None:
    for layer in body.names:
        if isinstance(layer, LearnedPositions):
            return layer.max_length
    longest = config.get("max_position_embeddings", 0)
    # Linear scaling stretches the context that the configuration names.
    rope = config.raw("rope_scaling") or config.raw("rope_parameters") or {}
    is_stretched = "linear" in (rope.get("rope_type"), rope.get("type"))
    return int(longest * (rope.get("factor", 1) if is_stretched else 1)) or None


def _limit(tokenizer: Tokenizer | None) -> int | None:
    settings = tokenizer.settings if tokenizer else {}
    longest = settings.get("model_max_length") or settings.get("max_len")
    return longest if type(longest) is int and 0 < longest < _NO_LIMIT else None
