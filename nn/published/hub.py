"""The folder of a published model: the user's own, or one that is downloaded."""

import os
import re
from pathlib import Path

from axonal.core import extras
from axonal.core.atomic import local
from axonal.core.errors import CheckpointError, ConfigError, brief
from axonal.nn.saving import shards

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
GENERATION = "generation_config.json"
_ADAPTER = "adapter_config.json"


class Repository:
    """A model's files. From the hub, only those that are asked for are downloaded."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise ConfigError(f"pretrained takes a name or a folder, not {name_or_folder!r:.100}.")
        self.name, self._revision = os.fspath(name_or_folder), revision
        path = local(name_or_folder)
        self._folder = path if path.is_dir() else None
        if self._folder and revision is not None:
            raise ConfigError(f"revision= is for a name on the hub, but {self.name} is a folder.")
        if path.is_file():
            raise CheckpointError(
                f"{self.name} is a file. Pass the folder that holds {CONFIG} and the weights.\n"
                "A file that Axonal saved is read by nn.load."
            )
        named = isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name)
        if not (self._folder or named):
            raise CheckpointError(f"cannot load {self.name}: no such folder.")

    def file(self, name: str, *, optional: bool = False) -> Path | None:
        """The path of a file, or None if the model has none of that name.

        Offline, the cache may not know whether a file exists. An `optional` one is then absent.
        """
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        hub = extras.require("huggingface_hub", "pretrained")
        errors = extras.require("huggingface_hub.errors", "pretrained")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except Exception as error:
            absent = isinstance(error, errors.EntryNotFoundError)
            if absent and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            # Offline, trust the cache's record that the file does not exist.
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if absent and (optional or cached is not None):
                return None
            raise CheckpointError(
                f"{self.name!r} is no folder, and its {name} cannot be downloaded "
                f"({brief(error)})\nCheck the name, the revision and the network. A gated or "
                "private model needs `hf auth login`."
            ) from error

    def refuse_adapter(self) -> None:
        """Refuse a PEFT adapter beside the weights, without which they are the untuned base."""
        if self.file(_ADAPTER, optional=True):
            raise CheckpointError(
                f"{self.name} holds a PEFT adapter, which Axonal does not read.\n"
                "For the tuned model, save the result of PEFT's merge_and_unload(). For the base, "
                f"load a copy of the folder without {_ADAPTER}."
            )

    def tensors(self) -> shards.Shards:
        """The weights, from one file or from all shards."""
        if self._folder:
            return shards.Shards(self._folder)
        entry = self.file(shards.SINGLE, optional=True) or self.file(shards.INDEX)
        if entry is None:
            raise CheckpointError(
                f"{self.name!r} has no weights as safetensors, and a pickle could run code.\n"
                "Choose a model or a revision that has them."
            )
        if entry.name == shards.INDEX:
            for name in sorted(set(shards.read_index(entry).values())):
                self.file(name)
        return shards.Shards(entry)
