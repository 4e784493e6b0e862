"""Gives images one form, wherever they come from: bytes, with channels last, at the run's size."""

import numpy as np

from offline_rl.errors import InputError


def looks_like_an_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Small matrices of numbers do not."""
    if len(shape) == 3:
        return dtype == np.uint8 or sorted(shape)[1] >= 16
    return len(shape) == 2 and dtype == np.uint8 and min(shape) >= 8


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's first axis is its shortest, and its last cannot be a few stacked frames' colours."""
    if len(shape) != 3 or shape[0] >= min(shape[1:]):
        return False
    return shape[1] == shape[2] or shape[0] <= 4 < shape[2] or shape[2] > 32


def as_bytes(images: np.ndarray, what: str) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    with np.errstate(invalid="ignore"):
        pixels = images.astype(np.uint8)
    if not np.array_equal(pixels, images) or pixels.max() == 1:
        raise InputError(f"{what}: an encoder takes images of whole numbers from 0 to 255, not from 0 to 1.")
    return pixels


def resized(images: np.ndarray, rank: int, size: int) -> np.ndarray:
    """To size x size, by Pillow's bilinear filter, which averages when it shrinks. An image has `rank` axes."""
    from PIL import Image

    lead, (height, width, *channels) = images.shape[:-rank], images.shape[-rank:]
    if height == width == size:
        return images
    flat = images.reshape(-1, height, width, *channels or [1])
    result = np.empty((len(flat), size, size, flat.shape[-1]), np.uint8)
    planes: list = [slice(None)] if channels == [3] else list(range(flat.shape[-1]))
    for source, target in zip(flat, result, strict=True):
        for plane in planes:
            image = Image.fromarray(source[..., plane]).resize((size, size), Image.Resampling.BILINEAR)
            target[..., plane] = np.asarray(image)
    return result.reshape(*lead, size, size, *channels)


def check_images(images: bool, shape: tuple[int, ...]) -> None:
    if not images and len(shape) > 2:
        raise InputError(f"Observations of shape {shape} are images: choose an encoder, such as encoder=impala_small.")
    if images and len(shape) not in (2, 3):
        raise InputError(f"encoder needs images of shape (height, width, channels), not observations of shape {shape}.")
