"""SSH signatures. `ssh-keygen` makes and checks them, and reads the `allowed_signers` file."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack

from msgspec import Struct
from msgspec.structs import replace

from formats.errors import Refused
from formats.keys import KeyNeeded, keyring, read_key_file
from formats.records import Checksum

NAMESPACE = "protobag"
_PROGRAM = "ssh-keygen"


class Signature(Struct, frozen=True, kw_only=True):
    """The armoured signature `text`, whose message is the checksum `of` and a line feed.

    `key` is the fingerprint of the key that made it. `signer` is the name under which an
    `allowed_signers` file lists that key, and is null if no such file was given.
    """

    of: Checksum
    text: str
    key: str | None = None
    signer: str | None = None


def require_ssh_keygen() -> None:
    if shutil.which(_PROGRAM) is None:
        raise KeyNeeded(f"Signatures need {_PROGRAM}, which is not installed. Install OpenSSH.")


def sign(checksum: str, private_key: bytes) -> bytes:
    done = _run("sign", checksum, "-n", NAMESPACE, "-f", private_key)
    if done.returncode:
        raise Refused(f"{_PROGRAM} cannot sign: {done.stderr.strip()} It must be 8.9 or later.")
    return done.stdout.encode()


def checked(signature: Signature | None, site: str | None, name: object) -> Signature | None:
    """A signature with its key and signer, or a refusal. Any listed signer fits no `site`."""
    signers = keyring().signers
    if signature is None:
        if signers is not None:
            raise Refused(
                f"{name} is not signed, and --signers accepts only signed packs. Ask its sender "
                "to pack it again with `--sign KEY`."
            )
        return None
    if signers is None and shutil.which(_PROGRAM) is None:
        return signature
    about = "-n", NAMESPACE, "-s", signature.text.encode()
    done = _run("check-novalidate", signature.of, *about)
    if done.returncode or not (key := re.search(r"SHA256:\S+", done.stdout)):
        if "No user exists" in done.stderr:
            raise KeyNeeded(f"{_PROGRAM} cannot run: {done.stderr.strip()}. Add it to /etc/passwd.")
        raise Refused(
            f"{name} does not match its signature: it was altered after it was signed. Do not use "
            "it, and ask its sender for a new copy."
        )
    if signers is None:
        return replace(signature, key=key[0])
    allowed = "-f", read_key_file(signers, "--signers")
    listed = _run("find-principals", "", *allowed, *about).stdout.splitlines()
    for signer in listed if site is None else [site]:
        if not _run("verify", signature.of, *allowed, *about, "-I", signer).returncode:
            return replace(signature, key=key[0], signer=signer)
    raise Refused(
        f"{name} is signed by the key {key[0]}, which {signers} does not list"
        + (f" for the site {site}" if site else "")
        + (f" (it is listed for {', '.join(listed)})" if listed else "")
        + ". Do not use it, unless that site confirms the key: then add the line "
        f"`{site or 'NAME'} ssh-ed25519 ...` from its .pub file."
    )


def _run(action: str, checksum: str, *arguments: str | bytes) -> subprocess.CompletedProcess[str]:
    """An argument in bytes is handed over as a file in memory, so that no key touches a disk."""
    require_ssh_keygen()
    command, handed = [_PROGRAM, "-Y", action], []
    with ExitStack() as files:
        for argument in arguments:
            if isinstance(argument, bytes):
                file = files.enter_context(os.fdopen(os.memfd_create("ssh"), "wb", buffering=0))
                os.fchmod(file.fileno(), 0o600)
                file.write(argument)
                handed.append(file.fileno())
                argument = f"/proc/self/fd/{file.fileno()}"
            command.append(argument)
        return subprocess.run(
            command,
            input=f"{checksum}\n",
            capture_output=True,
            errors="replace",
            pass_fds=handed,
            env={name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"},
        )
