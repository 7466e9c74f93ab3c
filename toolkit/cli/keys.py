"""The options of every command that reads packs or packed models."""

from toolkit.cli.options import PATH, Option, Options

KEYS: dict[str, Options] = {
    "Sealed packs": {
        "identity": Option(PATH, "Your private SSH key, to decrypt.", "KEY", repeatable=True),
        "signers": Option(
            PATH,
            "An allowed_signers file. A pack must be signed by a key listed for its site.",
            "FILE",
            once=True,
        ),
    }
}
