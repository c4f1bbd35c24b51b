#!/usr/bin/env bash
# Trains with slime on treadle's episodes, on one machine. See README.md beside this file.
# Arguments go to slime's train.py, after the ones below, and so replace them.
set -euo pipefail

refuse() {
    echo "launch.sh: $*" >&2
    exit 2
}

count() {
    [[ ${!1} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "$1 must be a whole number above 0, not '${!1}'"
}

for name in NUM_GPUS SLIME_HOME HF_CHECKPOINT MODEL_SCRIPT; do
    [[ -n ${!name:-} ]] || refuse "set $name"
done
count NUM_GPUS
((NUM_GPUS >= 2)) || refuse "NUM_GPUS is $NUM_GPUS, but training and rollout need one each"
if [[ -z ${TRAIN_GPUS:-} ]]; then
    # A power of two, so that it divides the batch.
    for ((TRAIN_GPUS = 1; TRAIN_GPUS * 4 <= NUM_GPUS; TRAIN_GPUS *= 2)); do :; done
fi
count TRAIN_GPUS
((TRAIN_GPUS < NUM_GPUS)) || refuse "TRAIN_GPUS=$TRAIN_GPUS of $NUM_GPUS leaves none for rollout"

: "${RL_GROUP_SIZE:=8}" "${RL_GLOBAL_BATCH_SIZE:=256}" "${RUN:=runs/slime}"
count RL_GROUP_SIZE
count RL_GLOBAL_BATCH_SIZE
((RL_GLOBAL_BATCH_SIZE % RL_GROUP_SIZE == 0 && RL_GLOBAL_BATCH_SIZE % TRAIN_GPUS == 0)) ||
    refuse "RL_GLOBAL_BATCH_SIZE=$RL_GLOBAL_BATCH_SIZE must be a multiple of" \
        "RL_GROUP_SIZE ($RL_GROUP_SIZE) and of TRAIN_GPUS ($TRAIN_GPUS)"

models=$SLIME_HOME/scripts/models
[[ -f $models/$MODEL_SCRIPT ]] || refuse "MODEL_SCRIPT: there is no $models/$MODEL_SCRIPT"
source "$models/$MODEL_SCRIPT" # Sets MODEL_ARGS, Megatron's description of the model.

if [[ -z ${ROLLOUT_BUFFER_URL:-} ]]; then
    serve=(treadle serve --run "$RUN/episodes" --port "${BUFFER_SERVER_PORT:-0}")
    if [[ -n ${CONFIG:-} || -z ${AIEVOBOX_AGENT_CONFIG:-}${AIEVOBOX_AGENT_ROOT:-} ]]; then
        serve+=(--config "${CONFIG:-$(dirname "${BASH_SOURCE[0]}")/geo3k.yaml}")
    fi
    exec {printed}< <(exec "${serve[@]}")
    server=$!
    trap 'kill "$server" 2>/dev/null || true' EXIT
    read -r ROLLOUT_BUFFER_URL <&"$printed" || refuse "treadle serve did not start"
fi

# An empty entry would put the working folder on the path.
export PYTHONPATH=$SLIME_HOME${MEGATRON_HOME:+:$MEGATRON_HOME}${PYTHONPATH:+:$PYTHONPATH}
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}

python3 "$SLIME_HOME/train.py" \
    "${MODEL_ARGS[@]}" \
    --actor-num-nodes 1 \
    --actor-num-gpus-per-node "$TRAIN_GPUS" \
    --rollout-num-gpus "$((NUM_GPUS - TRAIN_GPUS))" \
    --rollout-num-gpus-per-engine 1 \
    --num-gpus-per-node "$NUM_GPUS" \
    --hf-checkpoint "$HF_CHECKPOINT" \
    --load "$HF_CHECKPOINT" \
    --save "$RUN/weights" \
    --save-interval 20 \
    --rollout-function-path treadle.compat.safactory.slime.generate_rollout \
    --custom-reward-post-process-path treadle.compat.safactory.slime.normalize_rewards \
    --rollout-buffer-url "$ROLLOUT_BUFFER_URL" \
    --disable-rollout-global-dataset \
    --num-rollout 300 \
    --rollout-batch-size "$((RL_GLOBAL_BATCH_SIZE / RL_GROUP_SIZE))" \
    --n-samples-per-prompt "$RL_GROUP_SIZE" \
    --global-batch-size "$RL_GLOBAL_BATCH_SIZE" \
    --rollout-max-response-len 1024 \
    --rollout-max-context-len "${LLM_MAX_LENGTH:-5120}" \
    --rollout-temperature "${LLM_TEMPERATURE:-1}" \
    --advantage-estimator grpo \
    --use-tis \
    --optimizer adam \
    --lr 1e-6 \
    --lr-decay-style constant \
    --attention-dropout 0 \
    --hidden-dropout 0 \
    --use-dynamic-batch-size \
    --max-tokens-per-gpu 8192 \
    "$@"
