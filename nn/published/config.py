"""A published configuration, in which every setting must be read, or known not to matter."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from axonal.core.errors import ConfigError, listing

T = TypeVar("T")

# Where a file came from, how its weights were first drawn, and how transformers runs or decodes.
_BOOKKEEPING = """
    transformers_version transformers.js_config torch_dtype dtype initializer_range use_cache
    gradient_checkpointing attn_implementation output_past output_attentions output_hidden_states
    return_dict torchscript use_bfloat16 chunk_size_feed_forward tokenizer_class finetuning_task
    task_specific_params problem_type id2label label2id num_labels bos_token_id eos_token_id
    eos_token_ids pad_token_id sep_token_id do_sample temperature top_k top_p max_length min_length
    num_beams num_return_sequences length_penalty repetition_penalty no_repeat_ngram_size
    early_stopping label_names unsloth_fixed unsloth_version
"""


class Config:
    """The settings of a JSON file. Their defaults are those of the reference implementation."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values, self._source = values, source
        self._seen = {key for key in values if key.startswith("_")}
        self._sections: list[Config] = []
        self.ignore(_BOOKKEEPING)

    def get(self, key: str, default: T) -> T:
        """A setting of its default's type, with a list as a tuple. Null gives the default."""
        self._seen.add(key)
        value: Any = self._values.get(key)
        if value is None:
            return default
        if not _is_like(value, default):
            self.refuse(key, f"It must be like {default!r}.")
        setting: T = tuple(value) if isinstance(value, list) else value  # type: ignore[assignment]
        return setting

    def raw(self, key: str) -> Any:
        """A setting of any kind, or None."""
        self._seen.add(key)
        return self._values.get(key)

    def choice(self, key: str, default: Any, known: Mapping[Any, T]) -> T:
        """What a setting stands for, among those that are supported."""
        if (value := self.get(key, default)) not in known:
            self.refuse(key, f"Supported: {listing(map(repr, known), 20)}.")
        return known[value]

    def require(self, **supported: Any) -> None:
        """Refuse these settings unless they are absent, or have these values."""
        for key, value in supported.items():
            self.choice(key, value, {value: None})

    def ignore(self, keys: str) -> None:
        """Accept settings, separated by spaces, that do not change what the model computes."""
        self._seen.update(keys.split())

    def assume(self, **defaults: object) -> None:
        """Take these values for settings that are absent. One that is null stays so."""
        self._values = {**defaults, **self._values}
        self._seen.update(defaults)

    def section(self, key: str) -> "Config":
        """A nested object of settings."""
        self._sections.append(Config(self.get(key, {}), f"{key} in {self._source}"))
        return self._sections[-1]

    def refuse(self, key: str, advice: str) -> NoReturn:
        raise ConfigError(
            f"{self._source} has {key}={self._values.get(key)!r:.100}, which is not supported.\n"
            f"{advice}"
        )

    def refuse_unread(self) -> None:
        """Refuse any setting that nothing has read."""
        for key, value in self._values.items():
            if key not in self._seen and value not in (None, {}, []):
                self.refuse(
                    key,
                    "Axonal does not know that setting. If it changes nothing that the model "
                    "computes, delete it in a copy of the folder.",
                )
        for section in self._sections:
            section.refuse_unread()


def _is_like(value: object, default: object) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, list) and all(_is_like(item, default[0]) for item in value)
    return type(value) is type(default) or (type(value), type(default)) == (int, float)
