"""A column of numbers or bools, or of lists of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from axonal.codecs.column import (
    Array,
    ColumnCodec,
    Harm,
    Mismatch,
    OnnxInput,
    RawArray,
    Saved,
    changed_fields,
)
from axonal.core.errors import DataError

_EXACT = 2.0**24  # Every whole number up to here is a float32.


@dataclass(frozen=True)
class NumberCodec(ColumnCodec):
    """Numbers stay as they are, and a missing one may be filled.

    Attributes:
        type: "number" or "bool".
        dtype: "float32" if the source had that, so that new rows are rounded alike.
        width: The length of the lists, if the column holds lists.
        decimal: The decimal mark, and `delimiter` that of the file in which it was found.
        assumed: Whether nothing showed that mark.
        fill: The substitute for a missing value.
        filled: Whether any row needed it.
    """

    type: str = "number"
    dtype: str | None = None
    width: int | None = None
    decimal: str | None = None
    delimiter: str | None = None
    assumed: bool = False
    fill: float | None = None
    filled: bool = False

    @property
    def fills_gaps(self) -> bool:
        return self.fill is not None

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return (self.width,) if self.width else ()

    @property
    def gap_values(self) -> Sequence[float]:
        if self.fill is None or not self.filled:
            return super().gap_values
        return [self.fill] * self.encoded_width

    @classmethod
    def fit(
        cls, codecs: Mapping[str, Self], raw: RawArray, fills: Mapping[str, float] | None
    ) -> Mapping[str, Self]:
        if fills is None:
            return codecs
        sums = np.zeros(len(raw.names))
        counts = np.zeros(len(raw.names))
        for block in raw.blocks:
            sums += np.nansum(block, 0, np.float64)
            counts += np.isfinite(block).sum(0)
        positions = defaultdict(list)
        for position, name in enumerate(raw.names):
            positions[name].append(position)
        fitted = {}
        for name, at in positions.items():
            if name not in fills and not counts[at].any():
                raise DataError(
                    f"column {name!r} has no values in the training rows, so it has no mean.\n"
                    f"Leave it out, or give its fill: fill={{{name!r}: 0}}."
                )
            fill = fills[name] if name in fills else sums[at].sum() / counts[at].sum()
            fitted[name] = replace(codecs[name], fill=float(fill))
        return fitted

    @classmethod
    def encoder(cls, codecs: Mapping[str, Self], raw: RawArray) -> Callable[[Array], Array] | None:
        if not raw.has_gaps:
            return None
        # Where there is no fill, no example reads the value, but a device may still check it.
        fills = np.array([codecs[name].fill or 0 for name in raw.names])
        return lambda block: np.where(np.isnan(block), fills.astype(block.dtype), block)

    def encode_value(self, value: Any) -> float:
        if self.width or not (isinstance(value, float | int) and abs(value) <= _EXACT):
            raise LookupError
        return float(np.float32(value)) if self.dtype == "float32" else value

    def export(self, onnx: OnnxInput, missing_values: Sequence[str]) -> Any:
        import jax.numpy as jnp

        def encode(x: Any) -> tuple[Any, Any]:
            is_missing = ~jnp.isfinite(x)
            x = x.astype(self.dtype).astype(x.dtype) if self.dtype else x
            return jnp.where(is_missing, self.fill or 0, x), is_missing & (not self.fills_gaps)

        return onnx.numbers(encode)

    def adopting(self, trained: ColumnCodec) -> ColumnCodec:
        if isinstance(trained, NumberCodec) and trained.fills_gaps and self.fills_gaps:
            return replace(self, fill=trained.fill)
        return self

    def merged(self, others: Sequence[Self]) -> Self:
        fills = [codec.fill for codec in (self, *others) if codec.fill is not None]
        return replace(self, fill=float(np.mean(fills))) if fills else self

    def mismatches(self, trained: Self) -> Iterator[Mismatch]:
        if self.assumed and trained.decimal == ",":
            text = "was taken to have decimal points, but had decimal commas"
            yield Mismatch(Harm.NEW_MEANING, text)
        if self.filled and self.fills_gaps and trained.fill not in (None, self.fill):
            text = f"is filled with {self.fill:.6g}, but was with {trained.fill:.6g}"
            yield Mismatch(Harm.NEW_MEANING, text)

    def save(self) -> Saved:
        reading = {"type": self.type, **changed_fields(self, without=["fill"])}
        return {"columns": reading} | ({"fills": self.fill} if self.fills_gaps else {})

    @classmethod
    def load(cls, saved: Saved) -> Self:
        """The inverse of `save`."""
        return cls(**saved["columns"], fill=saved.get("fills"))
