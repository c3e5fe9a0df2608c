#!/bin/bash
# Train the registrar: train_registrar.sh MINUTES DATA_DIRECTORY OUTPUT_DIRECTORY
# Writes simulated.safetensors, which has seen simulation only, and mixed.safetensors, which is
# fine-tuned from it on DATA_DIRECTORY/index/train-{labels,boxes}*.jsonl too.
set -euo pipefail
minutes=$1 data_directory=$2 output_directory=$3
python=${PYTHON:-python3} device=${DEVICE:-cuda} workers=${WORKERS:-4} batch=${BATCH:-12}
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
mkdir -p "$output_directory"

evaluate() { "$python" -c "print($1)"; }

# train_stage NAME FRACTION_OF_THE_REMAINING_TIME ARGUMENT...
train_stage() {
    local name=$1 stage_minutes status=0
    stage_minutes=$(evaluate "max(0.3, $2 * ($minutes - 0.15 - $SECONDS / 60))")
    shift 2
    "$python" -m pt3_perception train registrar "$work_directory"/sites*/index/simulated.jsonl "$@" \
        --minutes "$stage_minutes" --batch "$batch" --workers "$workers" --device "$device" \
        --out "$work_directory/$name" &
    local process_id=$!
    while kill -0 $process_id 2>/dev/null; do
        sleep 2
        copy_outputs "$name"
    done
    wait $process_id || status=$?
    copy_outputs "$name"
    return $status
}

copy_outputs() {
    if [ -e "$work_directory/$1/log.jsonl" ]; then
        cp -u "$work_directory/$1/weights.safetensors" "$output_directory/$1.safetensors"
        cp -u "$work_directory/$1/log.jsonl" "$output_directory/$1.jsonl"
    fi
}

site_count=$(evaluate "max(1, round(10 * $minutes))")
for seed in $(seq 0 "$workers"); do
    "$python" -m pt3_perception simulate --sites "$site_count" --seed "$seed" \
        --out "$work_directory/sites$seed" &
done
wait
echo "simulation took $SECONDS s"
train_stage simulated 0.76 --terms Apache-2.0
train_stage mixed 1 "$data_directory"/index/train-{labels,boxes}*.jsonl --seed 1 --rate 1.5e-3 \
    --start "$work_directory/simulated/weights.safetensors" \
    --terms "CC BY-NC-SA 4.0, non-commercial use only"
tail -qn 1 "$output_directory"/*.jsonl
