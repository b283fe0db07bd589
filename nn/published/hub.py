"""The folder of a published model: the user's own, or one that is downloaded."""

import os
import re
from pathlib import Path
from typing import Any

from axonal.core import extras
from axonal.core.atomic import local
from axonal.core.errors import CheckpointError, ConfigError, brief
from axonal.nn.published.config import Config
from axonal.nn.saving import shards

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
GENERATION = "generation_config.json"
ADAPTER = "adapter_config.json"


class Repository:
    """A model's files. From the hub, only those that are asked for are downloaded."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise ConfigError(f"pretrained takes a name or a folder, not {name_or_folder!r:.100}.")
        self.name, self.revision = os.fspath(name_or_folder), revision
        self._is_offline = False
        path = local(name_or_folder)
        self._folder = path if path.is_dir() else None
        if self._folder and revision is not None:
            raise ConfigError(f"revision= is for a name on the hub, but {self.name} is a folder.")
        if path.is_file():
            raise CheckpointError(
                f"{self.name} is a file. Pass the folder that holds {CONFIG} and the weights.\n"
                "A file that Axonal saved is read by nn.load or Predictor.load."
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
        options = {"revision": self.revision, "local_files_only": self._is_offline}
        try:
            return Path(hub.hf_hub_download(self.name, name, **options))
        except Exception as error:
            absent = isinstance(error, errors.EntryNotFoundError)
            if absent and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            # Offline, trust the cache's record that the file does not exist.
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            self._is_offline |= absent and status is None  # Each try would wait for the network.
            # A mirror may answer with a bare 404. A server's failure says nothing of the file.
            if absent and (cached is not None or (optional and status in (None, 403, 404))):
                return None
            raise CheckpointError(
                f"{self.name!r} is no folder, and its {name} cannot be downloaded "
                f"({brief(error)})\nCheck the name, the revision and the network. A gated or "
                "private model needs `hf auth login`."
            ) from error

    @property
    def address(self) -> str:
        """What finds this model again, from any working directory."""
        return str(self._folder.absolute()) if self._folder else self.name

    def json(self, name: str, *, optional: bool = True) -> dict[str, Any] | None:
        """The object in a JSON file, if the model has that."""
        path = self.file(name, optional=optional)
        return shards.read_json(path) if path else None

    def settings(self, name: str) -> Config:
        """The settings in a JSON file, which are none if the model lacks it."""
        return Config(self.json(name) or {}, f"the {name} of {self.name}")

    def text(self, name: str) -> str | None:
        """The text of a file, if the model has that."""
        path = self.file(name, optional=True)
        try:
            return path.read_text("utf-8") if path else None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"cannot load {path}: {brief(error)}") from None

    def has_weights(self) -> bool:
        return any(self.file(name, optional=True) for name in (shards.INDEX, shards.SINGLE))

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
