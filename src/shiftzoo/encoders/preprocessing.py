"""A model's resizing and normalization, as plain data that can be stored and exported."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.images.intensity import PixelRange
from shiftzoo.runtime.device import copy_to_device

# Increment this when shiftzoo's decoding, resizing or pooling changes a model's features, and keep the code of each
# earlier version for stored runs. It is stored as `FeatureKey.recipe`.
PREPROCESSING_VERSION = 3


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a decoded image to a network's input."""

    size: tuple[int, int]  # of the network's input: height, width
    resize: int | tuple[int, int]  # the size before the center crop: the shorter side, or height and width
    interpolation: str  # the name of a Pillow filter, in lowercase
    mean: tuple[float, ...]  # per channel, on a scale of 0 to 1, as is `std`
    std: tuple[float, ...]
    round_crop: bool = True  # torchvision rounds the crop's offset, and transformers truncates it
    pixel_range: PixelRange | None = None  # for images of more than 8 bits

    @property
    def resize_mode(self) -> str:
        """The value of the `resize` option that describes these steps: "whole" or "crop"."""
        return "whole" if self.resize == self.size else "crop"

    def with_framing(self, framing: ImageInputConfig) -> Preprocessing:
        """Return a copy with the resize mode and the pixel range of `framing`."""
        resize = self.size if framing.resize == "whole" else self.resize
        return replace(self, resize=resize, pixel_range=framing.pixel_range)

    def with_image_size(self, image_size: int, resize_mode: str = "crop") -> Preprocessing:
        """Return a copy for a square input of `image_size` pixels, which crops only to make an image square."""
        size = (image_size, image_size)
        return replace(self, size=size, resize=size if resize_mode == "whole" else image_size)

    def resize_and_crop(self, image: Image.Image) -> np.ndarray:
        """Resize and crop `image` to a uint8 array of shape (height, width, 3).

        Both happen in one step, so that an image with an extreme aspect ratio is never allocated at its resized size.
        """
        if isinstance(self.resize, int):
            shorter_side = min(image.size)
            resized_height = self.resize * image.height // shorter_side
            resized_width = self.resize * image.width // shorter_side
        else:
            resized_height, resized_width = self.resize
        height, width = self.size
        to_integer = round if self.round_crop else int
        top = to_integer((resized_height - height) / 2)
        left = to_integer((resized_width - width) / 2)
        source_box = (
            left * image.width / resized_width,
            top * image.height / resized_height,
            (left + width) * image.width / resized_width,
            (top + height) * image.height / resized_height,
        )
        return np.asarray(image.resize((width, height), Image.Resampling[self.interpolation.upper()], source_box))

    def normalize_batch(self, images: list[np.ndarray], device: torch.device) -> torch.Tensor:
        """Stack and normalize uint8 images into float32 of shape (image_count, 3, height, width), channels-last."""
        return self.normalize(copy_to_device(np.stack(images), device).permute(0, 3, 1, 2))

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        """Normalize `images`, of shape (image_count, 3, height, width) and with values up to 255, to float32."""
        statistics = 255 * np.array([self.mean, self.std], dtype=np.float32)
        mean, std = copy_to_device(statistics[..., None, None], images.device)
        return (images - mean).div_(std)
