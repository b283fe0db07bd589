"""A run as JSON and a flat dict of arrays, and back. Nothing in a checkpoint names code to run."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from axonal.core.errors import ConfigError
from axonal.core.hardware.mesh import is_key, put
from axonal.train.checkpoints.arrays import StoredArrays
from axonal.train.checkpoints.store import Manifest
from axonal.train.checkpoints.tensor_file import same_bytes
from axonal.train.progress import Progress
from axonal.train.provenance import Provenance
from axonal.train.selection import Parameter
from axonal.train.state import TrainState

Record = dict[str, Any]
"""An array's shape and dtype, and its name among the arrays, as the manifest holds them."""


def named(tree: object) -> list[tuple[list[str], Any]]:
    """Each leaf with its path."""
    return [
        ([jax.tree_util.keystr((key,), simple=True) for key in path], leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _templates(state: TrainState) -> dict[str, Any]:
    return {"state": state, "weights": state.weights, "opt_state": state.opt_state}


class Packer:
    """Turns values into JSON that points into `arrays` and `frozen`.

    Attributes:
        frozen: The frozen parameters that one host holds whole. A handler's copy adds none.
    """

    def __init__(self, state: TrainState, frozen: Collection[Parameter]) -> None:
        self._state = state
        self._frozen_names: dict[tuple[str, ...], str] = {
            ("params", *p): f"frozen-{i}" for i, p in enumerate(sorted(frozen))
        }
        self.frozen: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}

    def arrays(self) -> dict[str, Any]:
        """The arrays so far: in NumPy, but for those that are divided among devices."""
        return {
            name: np.asarray(x) if getattr(x, "is_fully_replicated", False) else x
            for name, x in self._arrays.items()
        }

    def leaves(self, tree: object) -> list[Record]:
        """A record for each leaf of a tree of arrays."""
        return [{"path": path, **self._array(leaf, path)} for path, leaf in named(tree)]

    def value(self, value: object, where: str) -> object:
        """A handler's memory, or any other nest of JSON values, arrays and known trees."""
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            if is_key(value) or value.dtype.kind not in "OSUMm":
                return {"array": self._array(value), "device": isinstance(value, jax.Array)}
        elif value is None or isinstance(value, bool | int | float | str):
            return value
        for name, template in _templates(self._state).items():
            if _alike(value, template):
                return {"like": name, "leaves": self.leaves(value)}
        if type(value) is list or type(value) is tuple:
            return {type(value).__name__: [self.value(item, where) for item in value]}
        if type(value) is dict:
            return {"dict": [[self.value(part, where) for part in item] for item in value.items()]}
        raise ConfigError(
            f"{where} holds a {type(value).__name__}, which a checkpoint cannot store.\n"
            "Keep numbers, text, lists, dicts, arrays, event.weights or event.state in "
            "event.memory, and anything else in event.scratch."
        )

    def _array(self, leaf: Any, path: Sequence[str] = ()) -> Record:
        record = {"shape": list(leaf.shape), "dtype": str(leaf.dtype), "array": None}
        if is_key(leaf):
            record["key"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        if leaf.size:  # Orbax refuses empty arrays.
            fixed = isinstance(leaf, jax.Array) or _is_read_only(leaf)
            record["array"] = self._store(leaf if fixed else np.array(leaf), path)
        return record

    def _store(self, array: Any, path: Sequence[str]) -> str:
        name = self._frozen_names.get(tuple(path[-3:]))
        if name and _is_whole_here(array):
            first = self.frozen.setdefault(name, array)
            if first is array or (first.dtype == array.dtype and same_bytes(first, array)):
                return name
        self._arrays[name := str(len(self._arrays))] = array
        return name


def _is_whole_here(array: Any) -> bool:
    return isinstance(array, np.ndarray) or array.is_fully_replicated or array.is_fully_addressable


def _is_read_only(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.flags.owndata and not array.flags.writeable


def _alike(value: Any, template: Any) -> bool:
    if type(value) is not type(template):
        return False
    try:
        same = jax.tree.map(
            lambda y, x: isinstance(x, jax.Array) and x.shape == y.shape, template, value
        )
    except (ValueError, TypeError):
        return False
    return set(jax.tree.leaves(same)) == {True}


def host_array(record: Record, arrays: StoredArrays) -> Any:
    """The array of a record: NumPy's, or a typed key."""
    if record["array"] is None:
        return np.zeros(record["shape"], jax.numpy.dtype(record["dtype"]))
    array: Any = np.asarray(arrays[record["array"]])
    if "key" in record:
        return jax.random.wrap_key_data(array, impl=record["key"])
    if str(array.dtype) != record["dtype"]:  # It was stored as its bytes.
        return array.view(jax.numpy.dtype(record["dtype"])).reshape(record["shape"])
    return array


class Unpacker:
    """Undoes a `Packer`, onto the devices that a template of the state names."""

    def __init__(
        self, state: TrainState, arrays: StoredArrays, place: Callable[[Any], object]
    ) -> None:
        self._state, self._arrays, self._place = state, arrays, place

    def tree(self, name: str, records: list[Record]) -> Any:
        """A tree like the state or one of its parts, with the same shardings."""
        template = _templates(self._state)[name]
        by_path = {tuple(record["path"]): record for record in records}
        leaves = (
            put(host_array(by_path[tuple(path)], self._arrays), like.sharding)
            for path, like in named(template)
        )
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def value(self, packed: Any) -> Any:
        """The inverse of `Packer.value`."""
        if not isinstance(packed, dict):
            return packed
        if "array" in packed:
            array = host_array(packed["array"], self._arrays)
            return self._place(array) if packed["device"] else array
        if "like" in packed:
            return self.tree(packed["like"], packed["leaves"])
        if "dict" in packed:
            return {self.value(key): self.value(value) for key, value in packed["dict"]}
        items = map(self.value, *packed.values())
        return list(items) if "list" in packed else tuple(items)


def pack(
    progress: Progress, state: TrainState, frozen: Collection[Parameter]
) -> tuple[Packer, Manifest]:
    """The run's arrays and manifest. They share nothing that training goes on to change."""
    packer = Packer(state, frozen)
    return packer, {
        "run": progress.run_id,
        "step": progress.step,
        "epoch": progress.epoch,
        "batch": progress.batch,
        "in_epoch": progress.in_epoch,
        "stop_epoch": progress.stop_epoch,
        "finished": progress.finished,
        **progress.provenance.to_json(),
        "state": packer.leaves(state),
        "history": {name: list(column) for name, column in progress.history.items()},
        "by_step": {name: list(column) for name, column in progress.by_step.items()},
        "totals": packer.value(progress.totals, "the metrics"),
        "memories": {
            name: packer.value(memory, f"the memory of the handler {name}")
            for name, memory in progress.memories.items()
        },
    }


def unpack(manifest: Manifest, unpacker: Unpacker) -> Progress:
    """The inverse of `pack`, for the progress."""
    copied = ("step", "epoch", "batch", "history", "by_step", "in_epoch", "stop_epoch", "finished")
    return Progress(
        manifest["run"],
        memories={name: unpacker.value(memory) for name, memory in manifest["memories"].items()},
        provenance=Provenance.from_json(manifest),
        totals=unpacker.value(manifest["totals"]),
        **{name: manifest[name] for name in copied},
    )
