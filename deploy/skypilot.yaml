# From the checkout's root, with HF_TOKEN set:
#   sky jobs launch deploy/skypilot.yaml --secret HF_TOKEN --env DATA=s3://BUCKET/chats.jsonl --env OUTPUT=s3://BUCKET/run
# This task has not been run on a cloud. SkyPilot 0.14.3 parses it, and its `run` script resumed on two CPU processes.
name: podtune
workdir: .
num_nodes: 1

resources:
  accelerators: H100:8
  use_spot: true
  disk_size: 512
  job_recovery:
    recover_on_exit_codes: [75]  # SkyPilot recovers from a preemption by itself. Any other failure ends the job.

envs:
  CONFIG: llama3_8b.yaml  # a shipped recipe, or a file in the checkout
  EXTRAS: cuda,s3
  DATA: null
  OUTPUT: null

secrets:
  HF_TOKEN: null

setup: |
  set -e
  uv venv --clear --python 3.11 "$HOME/podtune-env"
  uv pip install --python "$HOME/podtune-env" --constraint constraints.txt ".[$EXTRAS]"

run: |
  if [[ "$OUTPUT" != *://* ]]; then
    echo "OUTPUT must be in a bucket, since a preemption takes the disk and its checkpoints." >&2
    exit 2
  fi
  "$HOME/podtune-env/bin/podtune" --config "$CONFIG" "data.train=$DATA" "output=$OUTPUT" \
    --coordinator "$(head -n 1 <<< "$SKYPILOT_NODE_IPS"):8476" \
    --processes "$SKYPILOT_NUM_NODES" --process-id "$SKYPILOT_NODE_RANK"
