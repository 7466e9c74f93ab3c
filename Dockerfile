# docker build -t toolkit .                           the GPU image (CUDA 13), which also runs on a CPU
# docker build -t toolkit:cuda12 --target cuda12 .    for drivers before 580, and cards before Turing
# docker build -t toolkit:cpu --target cpu .          a smaller image, without CUDA
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/toolkit/bin:$PATH \
    TOOLKIT_BUNDLED_WEIGHTS=/opt/weights \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONNOUSERSITE=1

FROM base AS source
COPY pyproject.toml constraints.txt README.md docker/install.sh /source/
COPY formats /source/formats
COPY toolkit /source/toolkit

FROM source AS build-cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN TORCH_INDEX=$CPU_TORCH_INDEX sh /source/install.sh cpu

FROM source AS build-cuda12
ARG CUDA12_TORCH_INDEX=https://download.pytorch.org/whl/cu126
RUN TORCH_INDEX=$CUDA12_TORCH_INDEX sh /source/install.sh cuda12

FROM source AS build-gpu
# Empty means pip's own index, whose torch has CUDA.
ARG GPU_TORCH_INDEX=
RUN TORCH_INDEX=$GPU_TORCH_INDEX sh /source/install.sh gpu

FROM base AS runtime
# ssh-keygen signs packs and checks their signatures.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client libnss-wrapper \
    && rm -rf /var/lib/apt/lists/*
COPY --chmod=755 docker/entrypoint.sh /usr/local/lib/toolkit/toolkit
COPY --chmod=755 docker/ssh-keygen.sh /usr/local/lib/toolkit/ssh-keygen
ENV PATH=/usr/local/lib/toolkit:$PATH
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["toolkit"]
CMD ["--help"]

FROM runtime AS cpu
COPY --from=build-cpu /opt /opt
ENV TOOLKIT_IMAGE=cpu

FROM runtime AS gpu-runtime
ENV TOOLKIT_IMAGE=gpu \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM gpu-runtime AS cuda12
COPY --from=build-cuda12 /opt /opt

FROM gpu-runtime AS gpu
COPY --from=build-gpu /opt /opt
