"""The two ways in which input is turned down. Each message names the cause and the remedy."""


class Refused(Exception):
    """The call or its input cannot be used, and no work was done."""


class SlideError(Exception):
    """One slide cannot be processed. The others go on."""
