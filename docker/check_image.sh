#!/usr/bin/env bash
# Builds an image and runs every step in it: as a user with no name and no home, on read-only
# input, and without a network. Uses Docker where an engine runs, and buildah as root elsewhere.
#
#   check_image.sh gpu|cuda12|cpu [BUILD_OPTION...]
#
# Without a registry, give buildah a base as a folder (needs python3, python3-venv, certificates):
#   debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm base
#   BASE_FOLDER=base check_image.sh cpu --build-arg CPU_TORCH_INDEX=
set -euo pipefail
here=$(dirname "$(realpath "$0")")
target=$1 image=toolkit:$1 user=54321:54321
options=(--target "$target" --tag "$image" "${@:2}")
scratch=$(mktemp -d)
install -d -m 777 "$scratch"/{input,work,tmp}
cp "$here/cohort.py" "$scratch/input"
chmod 755 "$scratch"

if docker info > /dev/null 2>&1; then
    docker build "${options[@]}" "$here/.."
    entrypoint=$(docker inspect --format '{{.Config.Entrypoint}}' "$image")
    inside() {
        docker run --rm --read-only --network none --user "$user" "${mounts[@]}" \
            --entrypoint "$1" "$image" "${@:2}"
    }
else
    if [[ -n ${BASE_FOLDER:-} ]]; then
        base=$(buildah from scratch)
        buildah add --quiet "$base" "$BASE_FOLDER" /
        buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
        buildah commit --quiet --rm "$base" toolkit-base
        options+=(--build-arg BASE_IMAGE=localhost/toolkit-base)
    fi
    buildah bud --isolation chroot "${options[@]}" "$here/.."
    entrypoint=$(buildah inspect --format '{{.OCIv1.Config.Entrypoint}}' "$image")
    container=$(buildah from "$image")
    trap 'buildah rm "$container" > /dev/null' EXIT
    inside() {  # the root is not read-only here, but this user can write nowhere in it
        unshare --net buildah run --isolation chroot --user "$user" "${mounts[@]}" "$container" -- "$@"
    }
fi
[[ $entrypoint == "[toolkit]" ]]

mounts=(-v "$scratch/input:/input" -v "$scratch/work:/work" -v "$scratch/tmp:/tmp")
inside python /input/cohort.py /input
mounts[1]+=:ro
inside toolkit doctor --out /work | tee "$scratch/doctor"
grep -q "^ok *cucim" "$scratch/doctor"
inside toolkit tile /input/slides --out /work/tiles --max-failed 1
inside toolkit embed /work/tiles --out /work/features 2>&1 | tee "$scratch/embed"
if [[ $target != cpu ]]; then grep -q -- --gpus "$scratch/embed"; fi
inside toolkit cluster /work/features --out /work/bags
inside toolkit train protomixer /work/bags --labels /input/labels.csv --out /work/run
inside toolkit pack /work/bags --labels /input/labels.csv --min-tiles 1 --out /work/site.pack
inside ssh-keygen -q -t ed25519 -N '' -f /work/key
inside ssh-keygen -Y sign -n file -f /work/key /work/site.pack
inside toolkit merge /work/site.pack --out /work/merged
inside toolkit export /work/features --to trident --out /work/exported
inside toolkit import /work/exported --encoder exported --out /work/imported
inside toolkit train movl /work/tiles --labels /input/labels.csv --backbone resnet50-trunc \
    --epochs 1 --out /work/movl
inside toolkit report /work/run --out /work/report.html
# Apptainer keeps the host's variables, and its home may be missing.
inside env HOME=/home/missing PYTHONPATH=/input PYTHONHOME=/missing \
    toolkit predict /work/run /input/slides --max-failed 1 --out /work/predictions.csv
grep -q "^damaged,failed" "$scratch/work/predictions.csv"
for made in tiles features bags run site.pack; do inside toolkit verify "/work/$made"; done
inside rm -rf /input/slides 2> /dev/null && { echo "The input was writable." >&2; exit 1; }
echo "The $target image passed. Its output is in $scratch."
