# The whole job on one machine. INPUT holds slides/ and labels.csv; WORK must exist.
#   INPUT=/data WORK=/results RUN_AS=$(id -u):$(id -g) docker compose run --rm summary
# For a GPU, add `gpus: all` to the embed service.
x-step: &step
  image: toolkit
  user: ${RUN_AS:?set RUN_AS to uid:gid}
  read_only: true
  network_mode: none
  tmpfs: [/tmp]
  volumes:
    - ${INPUT:?set INPUT}:/input:ro
    - ${WORK:?set WORK}:/work

services:
  tile:
    <<: *step
    command: [tile, /input/slides, --out, /work/tiles, --max-failed, "10"]
  embed:
    <<: *step
    command: [embed, /work/tiles, --out, /work/features, --max-failed, "10"]
    depends_on: {tile: {condition: service_completed_successfully}}
  cluster:
    <<: *step
    command: [cluster, /work/features, --out, /work/bags, --max-failed, "10"]
    depends_on: {embed: {condition: service_completed_successfully}}
  train:
    <<: *step
    command: [train, protomixer, /work/bags, --labels, /input/labels.csv, --out, /work/run]
    depends_on: {cluster: {condition: service_completed_successfully}}
  summary:
    <<: *step
    command: [inspect, /work/bags]
    depends_on: {train: {condition: service_completed_successfully}}
