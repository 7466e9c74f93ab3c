#!/bin/sh
# The image's `toolkit`. The user may have no name and no home, so caches go under TMPDIR.
cache=${TMPDIR:-/tmp}/toolkit-$(id -u)
export USER="${USER:-toolkit}"
export XDG_CACHE_HOME="$cache" CUDA_CACHE_PATH="$cache/cuda" CUPY_CACHE_DIR="$cache/cupy"
# Apptainer passes the host's variables in. Its Python paths must stay out of ours.
unset PYTHONPATH PYTHONHOME
exec /opt/toolkit/bin/python -I -m toolkit "$@"
