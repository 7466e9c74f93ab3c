"""The OpenSSH Ed25519 keys that seal and open packs, and which of them a call has at hand."""

import getpass
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from formats.errors import Refused

PASSPHRASE_FILE = "TOOLKIT_PASSPHRASE_FILE"
_MAKE_ONE = "`ssh-keygen -t ed25519` makes one."


class KeyNeeded(Refused):
    """The file may well be whole, but this call lacks what it takes to open or check it."""


@dataclass(frozen=True)
class Keyring:
    """`identities` are private keys that decrypt. `signers` is an `allowed_signers` file."""

    identities: tuple[Path, ...] = ()
    signers: Path | None = None

    @cached_property
    def unlocked(self) -> list[bytes]:
        """A passphrase is asked for once in a call, and only if something is encrypted."""
        return [private_key(path, "--identity") for path in self.identities]


_NO_KEYS = Keyring()
_current: ContextVar[Keyring] = ContextVar("keyring", default=_NO_KEYS)


def keyring() -> Keyring:
    return _current.get()


@contextmanager
def using(identities: Sequence[Path] = (), signers: Path | None = None) -> Iterator[None]:
    """Open packs with these keys inside the block. What is not given stays as it is outside."""
    for path in identities:
        read_key_file(path, "--identity")
    if signers is not None:
        read_key_file(signers, "--signers")
    keys = keyring()
    if identities or signers is not None:
        keys = Keyring(tuple(identities) or keys.identities, signers or keys.signers)
    token = _current.set(keys)
    try:
        yield
    finally:
        _current.reset(token)


def read_key_file(path: Path, option: str) -> bytes:
    if "PRIVATE KEY-----" in str(path):  # a message must not repeat it
        raise KeyNeeded(f"{option} was given a private key's text. Give the name of its file.")
    try:
        with path.open("rb") as file:
            return file.read(1 << 20)
    except OSError as error:
        raise KeyNeeded(
            f"{option} {path} cannot be read ({error.strerror}). Check the path, and in a "
            "container its mount."
        ) from error


def public_keys(path: Path) -> list[str]:
    """Each key in a file of recipients, which has one on a line."""
    import pyrage

    text = read_key_file(path, "--to").decode(errors="replace")
    if "PRIVATE KEY" in text:
        raise Refused(f"--to {path} is a private key. Give the receiver's public key, a .pub file.")
    lines = [line.split()[:2] for line in text.splitlines()]
    keys = [" ".join(words) for words in lines if words and not words[0].startswith("#")]
    wrong = f"--to {path} is not an OpenSSH Ed25519 public key. {_MAKE_ONE}"
    if not keys or not all(key.startswith("ssh-ed25519 ") for key in keys):
        raise Refused(wrong)
    try:
        for key in keys:
            pyrage.ssh.Recipient.from_str(key)
    except pyrage.RecipientError as error:
        raise Refused(wrong) from error
    return keys


def private_key(path: Path, option: str) -> bytes:
    """A private key in OpenSSH's format, without its passphrase. It must stay in memory."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization as codec
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    data, passphrase = read_key_file(path, option), None
    wrong = f"{option} {path} is not an OpenSSH Ed25519 private key. {_MAKE_ONE}"
    if data.startswith(b"ssh-"):
        raise KeyNeeded(f"{option} {path} is a public key. Give your private key, without .pub.")
    try:
        try:
            key = codec.load_ssh_private_key(data, None)
        except TypeError:
            passphrase = _passphrase(path)
            key = codec.load_ssh_private_key(data, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        mistyped = f"The passphrase of {path} is wrong. Try again."
        raise KeyNeeded(wrong if passphrase is None else mistyped) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise KeyNeeded(wrong)
    return key.private_bytes(codec.Encoding.PEM, codec.PrivateFormat.OpenSSH, codec.NoEncryption())


def _passphrase(key: Path) -> bytes:
    prompt, helper = f"Passphrase for {key}: ", os.environ.get("SSH_ASKPASS")
    if name := os.environ.get(PASSPHRASE_FILE):
        try:
            return Path(name).read_bytes().rstrip(b"\r\n")
        except OSError as error:  # not named, as it may be the passphrase itself
            raise KeyNeeded(
                f"The file in {PASSPHRASE_FILE} cannot be read ({error.strerror}). Check its path."
            ) from None
    prefers_helper = os.environ.get("SSH_ASKPASS_REQUIRE") in ("prefer", "force")
    if _has_terminal() and not (helper and prefers_helper):
        return getpass.getpass(prompt).encode()
    if helper:
        return subprocess.run([helper, prompt], stdout=subprocess.PIPE).stdout.rstrip(b"\r\n")
    raise KeyNeeded(
        f"{key} has a passphrase, and there is no terminal to ask on. Name a file that holds it "
        f"in {PASSPHRASE_FILE}, or a program that prints it in SSH_ASKPASS."
    )


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY))
    except OSError:
        return False
    return True
