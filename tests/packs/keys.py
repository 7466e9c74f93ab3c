"""SSH keys for tests."""

import shutil
import subprocess

import pytest


def needs(*programs):
    missing = [name for name in programs if shutil.which(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} is not installed")


def ssh_key(path, passphrase="", kind="ed25519"):
    options = ["-q", "-t", kind, "-a", "1", "-N", passphrase, "-C", "test", "-f", path]
    subprocess.run(["ssh-keygen", *options], check=True)
    return path


def public(key):
    return key.with_name(f"{key.name}.pub")


def signers_file(path, **keys):
    path.write_text("".join(f"{site} {public(key).read_text()}" for site, key in keys.items()))
    return path
