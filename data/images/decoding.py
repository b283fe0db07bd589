"""From an image file to pixels of one size, with Pillow."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from axonal.core.errors import ConfigError, DataError, brief, lookup
from axonal.core.extras import require
from axonal.core.options import pair, whole
from axonal.data.batch import Array

# Pillow knows many more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_MOST_WASTE = 64  # Times the area that is kept.


@dataclass(frozen=True)
class Decoder:
    """Reads files as the `images` of an encoding say."""

    size: tuple[int, int]
    resize: int | tuple[int, int]
    resample: str
    rounding: str
    channels: int

    @classmethod
    def checked(cls, images: Mapping[str, Any]) -> "Decoder":
        require("PIL.Image", "images")
        size, resize = pair("size", images["size"]), images["resize"]
        least = pair("resize", resize)
        if least[0] < size[0] or least[1] < size[1]:
            raise ConfigError(
                f"resize={resize} is too small to cut {size} from.\nMake it at least the size."
            )
        lookup("filter for resample", images["resample"], _FILTERS)
        lookup("rounding", images["rounding"], dict.fromkeys(("even", "down")))
        if whole("channels", images["channels"]) not in (1, 3):
            raise ConfigError(f"channels is 1 for grey or 3 for colour, got {images['channels']}.")
        resize = least[0] if isinstance(resize, Real) else least
        return cls(size, resize, images["resample"], images["rounding"], int(images["channels"]))

    def __call__(self, path: str) -> Array:
        """A file's pixels, as uint8 `(height, width, channels)`."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path, formats=_formats()) as image:
                if image.width * image.height > (Image.MAX_IMAGE_PIXELS or np.inf):
                    raise Image.DecompressionBombError
                ImageOps.exif_transpose(image, in_place=True)
                pixels = np.asarray(self._fitted(self._plain(image, path)))
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise DataError(
                f"{path} is too large: it has over {Image.MAX_IMAGE_PIXELS:,} pixels.\n"
                "Shrink it or, if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS."
            ) from None
        except (DataError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise DataError(
                f"cannot read the image {path} ({brief(error)}).\n"
                "Replace or remove it, or save it again as JPEG or PNG."
            ) from None
        return pixels.reshape(*self.size, self.channels)

    def _plain(self, image: Any, path: str) -> Any:
        """An image in 8-bit grey or colour."""
        from PIL import Image

        # Pillow's own conversion of these modes clips at 255.
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(
                f"{path} has pixels of 32 bits, whose range is not known.\n"
                "Save it with 8 or 16 bits, or scale it yourself and use data.from_arrays."
            )
        if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        mode = "RGB" if self.channels == 3 else "L"
        return image if image.mode == mode else image.convert(mode)

    def _fitted(self, image: Any) -> Any:
        """The middle of the resized image."""
        if isinstance(self.resize, int):
            width, height = (self.resize * side // min(image.size) for side in image.size)
        else:
            height, width = self.resize
        half = round if self.rounding == "even" else int
        top, left = half((height - self.size[0]) / 2), half((width - self.size[1]) / 2)
        box, resample = (
            (left, top, left + self.size[1], top + self.size[0]),
            _FILTERS[self.resample],
        )
        if width * height <= _MOST_WASTE * self.size[0] * self.size[1]:
            image = image.resize((width, height), resample)
            return image if (height, width) == self.size else image.crop(box)
        # Resizing all of a long strip could fill the memory. This way rounds a little differently.
        factors = (image.width / width, image.height / height) * 2
        within = np.minimum(np.multiply(box, factors), image.size * 2)
        return image.resize(self.size[::-1], resample, tuple(within))


@functools.cache
def _formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)
