"""How training asks for an image. Training itself needs no image library."""

from collections.abc import Callable

from formats.tensors import Array

Read = Callable[[int], Array]  # from an image's number to its H × W × 3 pixels
