"""Buckets against local paths, on a SeaweedFS that shares this machine's cores.

Usage: python -m benchmarks.storage [embed-tiles] [embed-slides] [fraction] [local]
"""

import contextlib
import os
import shutil
import sys

from benchmarks.common import fresh, tiles_in, toolkit
from benchmarks.slides import as_dicom, slide_with
from formats.files import atomic
from formats.paths import as_path
from tests import object_store
from tests.support import feature_dataset, random_features

DELAY = 0.03


@contextlib.contextmanager
def bucket():
    """Yields a bucket, and the proxy that all requests to it pass."""
    (folder := fresh("s3")).mkdir()
    with (
        object_store.seaweedfs(folder) as port,
        contextlib.closing(object_store.Proxy(port)) as proxy,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= object_store.environment(proxy.port)
        yield as_path(f"s3://{object_store.BUCKET}"), proxy


def upload(source, target):
    for file in [source] if source.is_file() else filter(os.path.isfile, source.rglob("[!.]*")):
        with atomic(target / file.relative_to(source.parent)) as temporary:
            shutil.copyfile(file, temporary)
    return target / source.name


def cohort(slides, tiles_each):
    (folder := fresh(f"{slides}-slides")).mkdir()
    for number in range(slides):
        shutil.copyfile(slide_with(tiles_each, 0.2527), folder / f"{number}.svs")
    return folder


def embed(folder, root, proxy):
    remote = upload(folder, root)
    on_disk = toolkit("embed", folder, "--out", out := fresh("features")).seconds
    proxy.delay = DELAY
    in_bucket = toolkit("embed", remote, "--out", root / f"features-of-{folder.name}").seconds
    proxy.delay, count = 0, tiles_in(out)
    print(
        f"| embed {folder.name} | {count:,} tiles | {on_disk:.1f} s | {in_bucket:.1f} s "
        f"| {on_disk / in_bucket:.0%} |"
    )


def embed_tiles(root, proxy):
    toolkit("tile", cohort(6, 300), "--out", tiles := fresh("tiles"))
    embed(tiles, root, proxy)


def embed_slides(root, proxy):
    embed(cohort(6, 300), root, proxy)
    embed(cohort(4, 800), root, proxy)


def fraction(root, proxy):
    svs = slide_with(10_000, 0.2527)
    for name, slide in {"SVS": svs, "DICOM": as_dicom(svs)}.items():
        remote = upload(slide, root / name)
        size = sum(file.stat().st_size for file in (root / name).rglob("*"))
        for sample in (100, 1000):
            proxy.fetched, proxy.requests = 0, []
            toolkit("tile", remote, "--out", fresh("tiles"), "--max-tiles", sample, "--workers", 2)
            print(
                f"| {name}, {size / 1e6:.0f} MB | {sample:,} | {proxy.fetched / size:.1%} "
                f"| {len(proxy.requests):,} |"
            )


def local(count=2000):
    """Tiny slides, so that the runner's own work shows. Run it in two checkouts to compare."""
    features = feature_dataset(fresh("tiny"), {str(n): random_features(n) for n in range(count)})
    out = fresh("tiny-bags")
    first, again = (toolkit("cluster", features, "--out", out).seconds for _ in range(2))
    print(f"| cluster, {count:,} slides | {first:.1f} s | again {again:.1f} s |")


if __name__ == "__main__":
    parts = {"embed-tiles": embed_tiles, "embed-slides": embed_slides, "fraction": fraction}
    for name in sys.argv[1:] or [*parts, "local"]:
        if name == "local":
            local()
            continue
        with bucket() as served:
            parts[name](*served)
