"""Encrypted and signed packs."""

import hashlib
import logging
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs
from safetensors.numpy import load_file

from formats import encryption, keys, signatures
from formats.bag import Bag
from formats.envelope import Seal
from formats.errors import Refused
from formats.pack import Entry, Pack, bag_checksum
from formats.pack_writer import write_pack
from formats.run import read_model
from tests.packs.keys import needs, public, signers_file, ssh_key
from tests.support import flip_byte, tensors_of
from toolkit.cohort.opening import open_collection
from toolkit.cohort.senders import senders
from toolkit.workflows.inspection import DISCLOSURE, inspect, verify
from toolkit.workflows.loading import load_bags
from toolkit.workflows.sharing import merge, pack

pytestmark = needs("ssh-keygen")
SECRET = "correct horse battery"


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    made = {name: ssh_key(folder / name) for name in ("north", "south", "centre")}
    signers = signers_file(folder / "signers", **made)
    return SimpleNamespace(**made, signers=signers, locked=ssh_key(folder / "locked", SECRET))


@pytest.fixture
def send(cohort, tmp_path):
    def send(name="sent", **options):
        options = {"labels": cohort.labels, "site": "north", "key": tmp_path / "key"} | options
        pack(cohort.bags, tmp_path / name, **options)
        return tmp_path / name

    return send


def test_a_sealed_pack_opens_for_each_recipient_and_no_one_else(send, key, tmp_path):
    sealed = send(to=[public(key.centre), public(key.north)], sign=key.north)
    assert b"protobag" not in sealed.read_bytes()
    plain = load_bags(send("plain"))
    for identity in (key.centre, key.north, [key.south, key.centre]):
        opened = load_bags(sealed, identity=identity, signers=key.signers)
        assert np.array_equal(opened.prototypes, plain.prototypes)
    for step in (verify, inspect, load_bags):
        with pytest.raises(Refused, match=r"is encrypted.*--identity"):
            step(sealed)
        with pytest.raises(Refused, match="not encrypted for the key"):
            step(sealed, identity=key.south)
    with pytest.raises(Refused, match="would leave it readable"):
        send()
    send(to=public(key.centre))


@needs("age")
def test_stock_tools_open_a_pack_and_check_its_signature(send, key, tmp_path):
    sealed, plain = send(to=public(key.centre), sign=key.north), tmp_path / "plain"
    subprocess.run(["age", "-d", "-i", key.centre, "-o", plain, sealed], check=True)
    assert len(load_file(plain)["prototypes"]) > 23
    content = plain.read_bytes()
    (tmp_path / "signature").write_bytes(content[-544:-32])
    check = ["ssh-keygen", "-Y", "verify", "-n", "protobag", "-f", key.signers, "-s", "signature"]
    message = f"{hashlib.sha256(content[:-544]).hexdigest()}\n".encode()
    for site, accepted in (("north", True), ("south", False)):
        done = subprocess.run([*check, "-I", site], input=message, cwd=tmp_path)
        assert (done.returncode == 0) == accepted

    subprocess.run(["age", "-R", public(key.south), "-o", tmp_path / "again", plain], check=True)
    assert verify(tmp_path / "again", identity=key.south, signers=key.signers) == []


def relabelled(path):
    """One label changed, with a checksum that fits."""
    body = path.read_bytes()[:-32].replace(b'"label":"a"', b'"label":"b"', 1)
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


def test_signers_refuse_the_unsigned_the_altered_and_another_sites_key(send, key, tmp_path):
    bad = {
        "is not signed": send("unsigned"),
        "does not match its signature": relabelled(send("altered", sign=key.north)),
        r"not list for the site north \(it is listed for south\)": send("wrong", sign=key.south),
    }
    for cause, path in bad.items():
        with pytest.raises(Refused, match=cause):
            merge(path, tmp_path / "all", signers=key.signers)
        assert len(verify(path, signers=key.signers)) == 1
    assert not (tmp_path / "all").exists()
    assert "altered" in verify(tmp_path / "altered")[0]
    with pytest.raises(Refused, match=r"--signers .* cannot be read"):
        verify(send(sign=key.north), signers=tmp_path / "absent")


def test_a_merged_dataset_remembers_who_signed(send, key, tmp_path):
    merge(send(sign=key.north, to=public(key.centre)), out := tmp_path / "all", identity=key.centre)
    listing = subprocess.check_output(["ssh-keygen", "-l", "-f", public(key.north)], text=True)
    for signers, signer in ((None, None), (key.signers, "north")):
        with keys.using(signers=signers):
            (sender,) = senders(open_collection([out]).entries)
        assert (sender["key"], sender["signer"]) == (listing.split()[1], signer)
    with pytest.raises(Refused, match=r"pack of north in .* does not list"):
        load_bags(out, signers=signers_file(tmp_path / "later", south=key.south))
    merge(send("unsigned"), out)
    with pytest.raises(Refused, match="is not signed"):
        load_bags(out, signers=key.signers)


def test_a_model_is_sealed_alike(run, key, tmp_path):
    pack(run, sent := tmp_path / "model", to=public(key.north), sign=key.centre, site="centre")
    opening = {"identity": key.north, "signers": key.signers}
    assert inspect(sent, **opening)["hash"] == read_model(run).hash[:16]
    assert "Signed by centre" in inspect(sent, **opening)[DISCLOSURE]["Protection"]
    pack(run, sent, to=public(key.north), sign=key.south, site="centre")
    assert "does not list for the site centre" in verify(sent, **opening)[0]
    pack(run, sent, to=public(key.north), sign=key.south)
    assert "Signed by south" in inspect(sent, **opening)[DISCLOSURE]["Protection"]
    pack(run, sent, to=public(key.north))
    assert "is not signed" in verify(sent, **opening)[0]
    assert verify(run, signers=key.signers) == []


def test_a_passphrase_works_and_shows_nowhere(send, key, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "_has_terminal", lambda: False)
    monkeypatch.delenv("SSH_ASKPASS", raising=False)
    with pytest.raises(Refused, match="has a passphrase, and there is no terminal"):
        send(sign=key.locked)
    monkeypatch.setenv(keys.PASSPHRASE_FILE, str(file := tmp_path / "passphrase"))
    file.write_text("mistyped")
    with pytest.raises(Refused, match=r"passphrase of .* is wrong"):
        send(sign=key.locked)

    calls, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: calls.append((a, k)) or run(*a, **k))
    file.write_text(SECRET + "\n")
    with caplog.at_level(logging.DEBUG):
        sealed = send(sign=key.locked, to=public(key.locked))
        monkeypatch.delenv(keys.PASSPHRASE_FILE)
        (helper := tmp_path / "helper").write_text(f"#!/bin/sh\ncat {file}\n")
        helper.chmod(0o700)
        monkeypatch.setenv("SSH_ASKPASS", str(helper))
        assert verify(sealed, identity=key.locked) == []
    assert len(calls) == 3  # to sign, to ask once, and to check
    for secret in (SECRET, "PRIVATE KEY"):
        assert secret not in caplog.text + str(calls)


def test_wrong_keys_are_refused_before_any_work(send, key, tmp_path, monkeypatch):
    other = ssh_key(tmp_path / "ecdsa", kind="ecdsa")
    for options, cause in (
        ({"to": key.centre}, "is a private key"),
        ({"to": public(other)}, "not an OpenSSH Ed25519 public key"),
        ({"sign": other}, "not an OpenSSH Ed25519 private key"),
        ({"sign": public(key.north)}, "is a public key"),
        ({"sign": key.north.read_text()}, r"^--sign was given a private key's text[^-]*$"),
    ):
        with pytest.raises(Refused, match=cause):
            send(**options)
    monkeypatch.setattr(signatures, "_PROGRAM", "no-ssh-keygen")
    with pytest.raises(Refused, match="Install OpenSSH"):
        send(sign=key.north)
    assert not (tmp_path / "key").exists()


@pytest.fixture
def large(send, key, tmp_path, monkeypatch):
    """A sealed pack with exemplars that is many times what a stream keeps."""
    monkeypatch.setattr(encryption, "_BLOCK", 4096)
    rng, index = np.random.default_rng(0), Pack(send()).index
    bags = [
        Bag(rows[:2], np.array([6, 5 + n]), np.ones(2, np.float32), rows[2:])
        for n, rows in enumerate(rng.standard_normal((60, 200, 16), np.float32))
    ]
    sizes = {"rows": 2, "exemplar_rows": 198}
    slides = [
        Entry(slide_id=f"{n:02}", n_tiles=11 + n, sha256=bag_checksum(bag), **sizes)
        for n, bag in enumerate(bags)
    ]
    seal = Seal.of([public(key.centre)], key.north)
    write_pack(tmp_path / "large", structs.replace(index, slides=slides), bags, seal=seal)
    return tmp_path / "large", bags


def test_merging_streams_and_writes_nothing_but_its_output(large, key, tmp_path, monkeypatch):
    (path, bags), starts, decrypt = large, [], encryption._decrypt
    monkeypatch.setattr(encryption, "_decrypt", lambda *a: starts.append(1) or decrypt(*a))
    monkeypatch.setattr("toolkit.packs.merging.cpu_count", lambda: 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    before = set(tmp_path.iterdir())
    merge(path, tmp_path / "all", identity=key.centre)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "all"}
    assert len(starts) < 10
    for bag, found in zip(bags, tensors_of(tmp_path / "all").values(), strict=True):
        assert bag_checksum(Bag.from_tensors(found)) == bag_checksum(bag)


def test_a_stream_goes_back_and_notices_a_swapped_file(large, key, send):
    path, bags = large
    with keys.using([key.centre]):
        streamed = Pack(path, streamed=True).bags
    for number in (58, 0, 59):
        assert np.array_equal(streamed[f"{number:02}"].exemplars, bags[number].exemplars)
    shutil.copy(send("other", to=public(key.centre)), path)
    with pytest.raises(Exception, match="does not match its checksum"):
        streamed["00"]


@pytest.mark.parametrize("at", [30, 200, 70_000, -1])
def test_damage_to_an_encrypted_pack_is_refused(large, key, tmp_path, at):
    whole = (path := large[0]).read_bytes()
    flip_byte(path, at)
    for content in (path.read_bytes(), whole[:at], whole + b"\0"):
        path.write_bytes(content)
        with pytest.raises(Refused):
            merge(path, tmp_path / "all", identity=key.centre)
    assert not (tmp_path / "all").exists()
