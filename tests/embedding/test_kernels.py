"""Private torch operators stay in one folder, and nothing depends on their working."""

import ast
import io
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.embedding.support import AVX2, CPU, ROOT, needs_avx2, needs_kernels
from toolkit.batch.devices import torch_threads
from toolkit.embedding.encoder import Normalise
from toolkit.embedding.engine import CPU_BATCH, Engine
from toolkit.embedding.frozen import synthetic_tiles
from toolkit.embedding.kernels import fallback
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl.backbone import Backbone

KERNELS = ROOT / "toolkit" / "embedding" / "kernels"
TILES = synthetic_tiles(64)
FORWARD = [
    "mkldnn._reorder_convolution_weight",
    "mkldnn._convolution_pointwise",
    "mkldnn._convolution_pointwise_",
]
BACKWARD = [
    "mkldnn._reorder_convolution_transpose_weight",
    "mkldnn._convolution_transpose_pointwise",
    "aten.threshold_backward",
]
PRIVATE = re.compile(
    r"torch(vision)?\.(ops\b|(cudnn|mkldnn|miopen)_|(\w+\.)*_[a-zA-Z])"  # dunders are public
)


def private_names(source):
    """The private torch names that a module uses, under whichever alias it imported them."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {name for name in names if PRIVATE.match(name)}


@pytest.mark.parametrize(
    "source",
    [
        "torch.ops.aten.relu(x)",
        "torch.cudnn_convolution_relu(x)",
        "torch.cpu._is_avx2_supported()",
        "from torch import ops",
        "import torch._C",
        "from torch.nn import functional as F; F._threshold(x)",
    ],
)
def test_private_names_are_recognised(source):
    assert private_names(source)


def test_only_the_kernels_folder_uses_private_operators():
    files = [path for package in ("toolkit", "formats") for path in (ROOT / package).rglob("*.py")]
    used = {path: names for path in files if (names := private_names(path.read_text()))}
    assert {path.parent for path in used} == {KERNELS}, used


class RaisingOperator:
    """A mock of an operator, and of each of its overloads, whose signature has changed."""

    def __getattr__(self, overload):
        return self

    def __call__(self, *arguments, **options):
        raise RuntimeError("unknown\nschema")


@pytest.fixture
def break_operator(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", False)

    def apply(operator, how):
        library, name = operator.split(".")
        namespace = getattr(torch.ops, library)
        if how == "raises":
            monkeypatch.setattr(namespace, name, RaisingOperator())
        else:  # a namespace looks a deleted operator up again, so it is replaced whole
            monkeypatch.setattr(torch.ops, library, Without(namespace, name))

    with torch_threads(1):
        yield apply


class Without:
    """A mock of an operator namespace that lacks one name."""

    def __init__(self, namespace, missing):
        self.namespace, self.missing = namespace, missing

    def __getattr__(self, name):
        if name == self.missing:
            raise AttributeError(f"no operator {name}")
        return getattr(self.namespace, name)


@pytest.fixture(scope="module")
def encoder():
    return replace(load_encoder("resnet18"), size=(64, 64))


def embedded(encoder, precision):
    images = []
    for tile in TILES:
        Image.fromarray(tile.numpy()).save(file := io.BytesIO(), "PNG")
        images.append(file.getvalue())
    with Engine(encoder, size=64, device="cpu", precision=precision, threads=1) as engine:
        ((features, _),) = engine.embed([(images, None)])
    return torch.from_numpy(features), engine.batch


def prompt_gradient(encoder):
    images = Normalise(encoder)(TILES.permute(0, 3, 1, 2))
    pattern = torch.zeros(1, 3, 64, 64, requires_grad=True)
    with Backbone(encoder, CPU, "fp32") as backbone:
        return torch.autograd.grad(backbone(images, pattern).square().sum(), pattern)[0]


@pytest.fixture(scope="module")
def with_kernels(encoder):
    with torch_threads(1):
        return embedded(encoder, "fp32")[0], prompt_gradient(encoder)


def skip_if_unused(operator):
    if operator.endswith("pointwise_") and torch.backends.cpu.get_cpu_capability() == "AVX2":
        pytest.skip("on AVX2, Winograd's algorithm adds all of a ResNet-18's skip connections")


def assert_one_warning(caplog):
    (message,) = [r.message for r in caplog.records if r.name == fallback.log.name]
    assert "plain torch" in message
    assert "\n" not in message


@needs_kernels
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_working_kernels_are_used(break_operator, caplog, encoder, precision):
    assert embedded(encoder, precision)[1] < CPU_BATCH
    with Backbone(encoder, CPU, "auto") as backbone:
        assert backbone.can_skip_backward
    assert "plain torch" not in caplog.text


@needs_kernels
@pytest.mark.parametrize("how", ["missing", "raises"])
@pytest.mark.parametrize("operator", FORWARD)
def test_embedding_falls_back_to_plain_torch(
    with_kernels, break_operator, caplog, encoder, operator, how
):
    skip_if_unused(operator)
    break_operator(operator, how)
    (features, batch), expected = embedded(encoder, "fp32"), with_kernels[0]
    assert (features - expected).norm() < 1e-4 * expected.norm()
    assert batch == CPU_BATCH
    assert torch.cosine_similarity(embedded(encoder, "auto")[0], expected).min() >= 0.999
    assert_one_warning(caplog)


@needs_kernels
@pytest.mark.parametrize("how", ["missing", "raises"])
@pytest.mark.parametrize("operator", FORWARD + BACKWARD)
def test_movl_falls_back_to_plain_torch(
    with_kernels, break_operator, caplog, encoder, operator, how
):
    skip_if_unused(operator)
    break_operator(operator, how)
    expected = with_kernels[1]
    assert (prompt_gradient(encoder) - expected).norm() < 0.03 * expected.norm()
    assert_one_warning(caplog)


def test_running_out_of_memory_is_not_blamed_on_the_kernels():
    def first_call():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        fallback.try_kernels(first_call)


@needs_kernels
@needs_avx2
def test_the_avx2_path_matches_plain_torch():
    command = [sys.executable, "-m", "tests.embedding.avx2_parity"]
    done = subprocess.run(command, cwd=ROOT, env=AVX2, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found.pop("capability") == "AVX2"
    assert list(found) == ["resnet18", "resnet50"]
    for own in found.values():
        assert own["precision"] == "fp32"
        # Both networks have 13 convolutions of 3 × 3 with a stride of 1.
        assert own["embedding"]["winograd_calls"] == own["backward"]["winograd_calls"] == 13
        assert own["embedding"]["error"] < 1e-4
        assert own["backward"]["error"] < 0.03  # rounding flips a few ReLUs
