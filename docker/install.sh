#!/bin/sh
# Run inside the image's build stage: installs the toolkit and the default weights under /opt.
set -eu
target=$1
install() { /opt/toolkit/bin/pip install --no-cache-dir --constraint /source/constraints.txt "$@"; }

python3 -m venv /opt/toolkit
if [ -n "$TORCH_INDEX" ]; then
    install --no-deps --index-url "$TORCH_INDEX" torch torchvision
fi
case $target in
gpu)
    install "/source[cucim]"
    ;;
cuda12)
    install "/source[cucim-cu12]"
    # With another build of torch, this image would fail on just the drivers that it is for.
    /opt/toolkit/bin/python -c 'import torch; assert torch.version.cuda[:3] == "12.", torch.__version__'
    ;;
cpu)
    # cuCIM's reader works without the GPU libraries that the rest of its package asks for.
    install /source lazy-loader
    install --no-deps cucim-cu13
    ;;
esac

HF_HOME=/tmp/download HF_HUB_CACHE=/opt/weights toolkit fetch resnet50-trunc
chmod -R a+rX /opt/weights
