"""LazySlide from a slide to features, with our encoder. Run it with LazySlide's own Python."""

import json
import sys
import time

import lazyslide
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi

if __name__ == "__main__":
    path, options = sys.argv[1], json.loads(sys.argv[2])
    slide = open_wsi(path)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    stages = timm.create_model(
        "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=[3]
    )
    stages.eval()
    statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*statistics)]
    start = time.perf_counter()
    features = lazyslide.tl.feature_extraction(
        slide,
        lambda images: stages(images)[0].mean((2, 3)),
        model_name="resnet50-trunc",
        transform=v2.Compose(steps),
        return_features=True,
        **options,
    )
    print("\n" + json.dumps({"tiles": len(features), "seconds": time.perf_counter() - start}))
