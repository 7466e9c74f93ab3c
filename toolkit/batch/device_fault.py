"""The GPU's own errors. No torch is imported, so that the runner can know them."""


class DeviceFault(OSError):
    """A GPU failed. As with a full disk, no slide is to blame and the step ends."""
