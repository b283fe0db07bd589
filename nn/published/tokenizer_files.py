"""A model's tokenizer from whichever files it publishes, as one `tokenizer.json`."""

import json
from typing import Any

from axonal.codecs.tokenizer import Tokenizer
from axonal.core.errors import CheckpointError, brief
from axonal.nn.published import hub

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
# The files of the machine that a tokenizer was saved on, and what the definition has instead.
_DROPPED = ("name_or_path", "special_tokens_map_file", "tokenizer_file", "added_tokens_decoder")
_WORD_PIECE_TOKENS = {f"{n}_token": f"[{n.upper()}]" for n in ("unk", "cls", "sep", "pad", "mask")}
_ROBERTA_TOKENS = {"cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA_TOKENS |= {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "mask")}
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}

_Json = dict[str, Any]


def read(source: hub.Repository, model_type: str, *, lower_case: bool = False) -> Tokenizer | None:
    """The tokenizer, or None if the model publishes none in a form that is known."""
    settings = (source.json("special_tokens_map.json") or {}) | (source.json(SETTINGS) or {})
    try:
        for key, token in settings.items():
            if key.endswith("_token") and isinstance(token, dict):
                settings[key] = token["content"]
        parts = source.json(DEFINITION) or _from_vocabulary(source, model_type, settings)
        if parts is None:
            return None
        _apply(settings, parts)
        if template := source.text(_TEMPLATE) or _default_template(settings.get("chat_template")):
            settings["chat_template"] = template
        if lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [parts.get("normalizer")])]
            parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the tokenizer's files of {source.name} are not valid: {brief(error)}"
        ) from None
    kept = {key: value for key, value in settings.items() if key not in _DROPPED}
    return Tokenizer(json.dumps(parts, ensure_ascii=False, separators=(",", ":")), kept)


def _default_template(published: Any) -> Any:
    """Of a list of named templates, the one for plain chats."""
    if not isinstance(published, list):
        return published
    return next((each["template"] for each in published if each["name"] == "default"), None)


def _apply(settings: _Json, parts: _Json) -> None:
    """Let the settings overrule the definition, as they do in `transformers`."""
    normalizer, splitter = (parts.get(key) or {} for key in ("normalizer", "pre_tokenizer"))
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {
            new: settings[old] for old, new in _BERT_NORMALIZER.items() if old in settings
        }
    if splitter.get("type") == "ByteLevel" and settings.get("add_prefix_space") is not None:
        splitter["add_prefix_space"] = settings["add_prefix_space"]


def _from_vocabulary(source: hub.Repository, model_type: str, settings: _Json) -> _Json | None:
    """The definition that the older files stand for."""
    if settings.get("word_tokenizer_type", "basic") != "basic":  # As MeCab for Japanese.
        return None
    if lines := source.text("vocab.txt"):
        pieces = lines.removesuffix("\n").split("\n")
        parts = _word_piece({piece: id for id, piece in enumerate(pieces)}, model_type, settings)
    elif model_type in ("gpt2", "roberta") and (lines := source.text("merges.txt")):
        merges = [line for line in lines.split("\n") if line and not line.startswith("#version")]
        parts = _byte_pairs(source.json("vocab.json") or {}, merges, model_type, settings)
    else:
        return None
    return {"version": "1.0", "added_tokens": _added(source, parts, settings), **parts}


def _word_piece(vocabulary: dict[str, int], model_type: str, settings: _Json) -> _Json:
    usual = _WORD_PIECE_TOKENS | (_ROBERTA_TOKENS if model_type == "mpnet" else {})
    settings |= usual | {"unk_token": "[UNK]"} | settings
    framing = "RobertaProcessing" if model_type == "mpnet" else "BertProcessing"
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    return {
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _framing(framing, vocabulary, settings),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": settings["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_pairs(vocabulary: _Json, merges: list[str], model_type: str, settings: _Json) -> _Json:
    is_framed = model_type == "roberta"
    settings |= (_ROBERTA_TOKENS if is_framed else {"eos_token": "<|endoftext|>"}) | settings
    return {
        "pre_tokenizer": dict(_BYTE_LEVEL),
        "post_processor": _framing("RobertaProcessing", vocabulary, settings)
        if is_framed
        else None,
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _framing(kind: str, vocabulary: _Json, settings: _Json) -> _Json:
    """What puts the special tokens around a text."""
    tokens = {name: settings[f"{name}_token"] for name in ("cls", "sep")}
    offsets = {"trim_offsets": True, "add_prefix_space": False} if "Roberta" in kind else {}
    return {"type": kind, **{name: [t, vocabulary[t]] for name, t in tokens.items()}, **offsets}


def _added(source: hub.Repository, parts: _Json, settings: _Json) -> list[_Json]:
    """The special tokens, and those that were added to the vocabulary."""
    extra = source.json("added_tokens.json") or {}
    ids = parts["model"]["vocab"] | extra
    special = {name for key, name in settings.items() if key.endswith("_token") and name in ids}
    special |= {t for t in settings.get("additional_special_tokens") or () if isinstance(t, str)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return [
        {
            "id": ids[t],
            "content": t,
            "special": t in special,
            "normalized": t not in special,
            **plain,
        }
        for t in sorted(special | set(extra), key=ids.__getitem__)
    ]
