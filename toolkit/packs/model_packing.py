"""The `pack` step for a run: its model alone, as one file."""

import logging
from pathlib import Path

from formats import envelope
from formats.envelope import Outgoing
from formats.errors import Refused
from formats.model import ModelFile
from formats.run import FOLDS, MODEL, is_run
from toolkit.packs.options import PackOptions
from toolkit.packs.sealing import describe_seal, seal_for

log = logging.getLogger(__name__)


def pack_model(model: ModelFile, out: Path, options: PackOptions) -> None:
    """Write the model alone, with no ids, paths or times."""
    seal = seal_for(out, "model", options)
    if out.exists() and _is_part_of_a_run(out):
        raise Refused(f"{out} exists and is not an earlier packed run. Choose another --out.")
    tensors = {name: Outgoing.of(a) for name, a in model.without_patients().tensors().items()}
    site = options.site if seal.signing_key else None
    envelope.write(out, "model", tensors, seal, checksum=False, site=site)
    log.info(f"pack: the model alone is in {out}, {describe_seal(seal)}.")


def _is_part_of_a_run(file: Path) -> bool:
    folder = file.resolve().parent
    if folder.name == FOLDS:
        return is_run(folder.parent)
    return file.name == MODEL and is_run(folder)
