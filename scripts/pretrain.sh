#!/usr/bin/env bash
# From raw text to a model trained from scratch, by BERT's recipe or the fast one.
# Usage: scripts/pretrain.sh CORPUS OUT_DIR [flags for run_pretraining.py]
# The variables below can be set in the environment. The same command goes on after a stop.
# docs/performance.md has the running time and the scores to expect.
set -euo pipefail
if [ $# -lt 2 ] || [[ $1 == -* || $2 == -* ]]; then
  echo "Usage: $0 CORPUS OUT_DIR [flags for run_pretraining.py]" >&2
  exit 2
fi
source "$(dirname "$0")/environment.sh"
corpus=$1 out=$2
shift 2

: "${RECIPE:=bert}" # or fast
: "${HELD_OUT:=}"   # text to evaluate on
: "${MODEL_SIZE:=tiny}"
: "${VOCAB_SIZE:=8000}"
: "${LOWER_CASE:=}" # true or false; by default as the text's script allows
: "${STEPS:=4000}"
: "${MINUTES:=}" # in place of STEPS

duration=("--num_train_steps=$STEPS" "--num_warmup_steps=$((STEPS / 5))")
if [ -n "$MINUTES" ]; then duration=("--train_minutes=$MINUTES" --warmup_proportion=0.2); fi
if [ -z "$HELD_OUT" ]; then
  echo "HELD_OUT is not set, so the model will be evaluated on its training text." >&2
fi

if [ "$RECIPE" != bert ]; then
  show_and_run run_pretraining.py "--recipe=$RECIPE" "--input_text=$corpus" \
    ${HELD_OUT:+"--eval_text=$HELD_OUT"} "--output_dir=$out/model" --do_train --do_eval \
    "--model_size=$MODEL_SIZE" "--vocab_size=$VOCAB_SIZE" ${LOWER_CASE:+"--do_lower_case=$LOWER_CASE"} \
    "${duration[0]}" ${LENGTH:+"--max_seq_length=$LENGTH"} \
    ${LEARNING_RATE:+"--learning_rate=$LEARNING_RATE"} "$@"
  exit
fi

: "${LENGTH:=32}"
: "${SHARDS:=8}"
if [ "$MODEL_SIZE" = tiny ]; then
  # From BERT's 0.02, so narrow a model stays long at guessing the commonest words.
  : "${INITIALIZER_RANGE:=0.08}" "${LEARNING_RATE:=2e-3}"
fi
: "${INITIALIZER_RANGE:=0.02}" "${LEARNING_RATE:=1e-4}"

vocab=$out/vocabulary/vocab.txt
lengths=("--max_seq_length=$LENGTH" "--max_predictions_per_seq=$(((LENGTH * 15 + 99) / 100))")

# The vocabulary takes a while to learn, so a stamp tells whether it is the one asked for.
learning=("--input_file=$corpus" "--vocab_size=$VOCAB_SIZE" "--model_size=$MODEL_SIZE"
  "--initializer_range=$INITIALIZER_RANGE" ${LOWER_CASE:+"--do_lower_case=$LOWER_CASE"})
stamp=$out/vocabulary/.learned
if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "${learning[*]}" ]; then
  show_and_run build_vocab.py "${learning[@]}" "--output_dir=$out/vocabulary"
  echo "${learning[*]}" >"$stamp"
fi

# Masks are drawn afresh in training, so further passes only vary the sentence pairs.
show_and_run create_pretraining_data.py "--input_file=$corpus" "--vocab_file=$vocab" \
  "--output_file=$out/records/train" "--num_shards=$SHARDS" --dupe_factor=3 "${lengths[@]}"

evaluation=()
if [ -n "$HELD_OUT" ]; then
  show_and_run create_pretraining_data.py "--input_file=$HELD_OUT" "--vocab_file=$vocab" \
    "--output_file=$out/records/held_out" --dupe_factor=1 "${lengths[@]}"
  evaluation=("--eval_file=$out/records/held_out" "--eval_steps=$(((STEPS + 4) / 5))")
fi

show_and_run run_pretraining.py "--input_file=$out/records/train-*" "--vocab_file=$vocab" \
  "--bert_config_file=$out/vocabulary/bert_config.json" "--output_dir=$out/model" \
  --do_train --do_eval --dynamic_masking "${lengths[@]}" "${duration[@]}" \
  "--learning_rate=$LEARNING_RATE" ${evaluation[@]+"${evaluation[@]}"} "$@"
