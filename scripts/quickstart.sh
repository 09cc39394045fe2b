#!/usr/bin/env bash
# The whole chain on the small texts in examples/: records, further pre-training of BERT-Tiny,
# fine-tuning, evaluation and predictions.
# Usage: scripts/quickstart.sh [OUT_DIR]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

out=${1:-quickstart_output}
model=google/bert_uncased_L-2_H-128_A-2
examples=$ROOT/examples
[ "$PWD" = "$ROOT" ] && examples=examples
mkdir -p "$out"

# A folder that was begun from random weights must go on that way.
if [ ! -d "$out/vocabulary" ] && vocab=$(
  PYTHONPATH="$ROOT" HF_HUB_ETAG_TIMEOUT=10 "$PYTHON" -c '
import sys
from bertlib.models.finding import find_model
print(find_model(sys.argv[1]).require_vocab())' "$model" 2>/dev/null
); then
  start=("--init_checkpoint=$model")
else
  echo "The model hub cannot be reached, so this run starts from random weights." >&2
  show_and_run build_vocab.py "--input_file=$examples/corpus.txt,$examples/reviews/train.tsv" \
    --vocab_size=1000 --model_size=tiny "--output_dir=$out/vocabulary"
  vocab=$out/vocabulary/vocab.txt
  start=("--bert_config_file=$out/vocabulary/bert_config.json" "--vocab_file=$vocab")
fi

show_and_run create_pretraining_data.py "--input_file=$examples/corpus.txt" "--vocab_file=$vocab" \
  "--output_file=$out/corpus.tfrecord" --max_seq_length=64 --max_predictions_per_seq=10

show_and_run run_pretraining.py "--input_file=$out/corpus.tfrecord" "${start[@]}" \
  "--output_dir=$out/pretrained" --do_train --do_eval --max_seq_length=64 \
  --max_predictions_per_seq=10 --num_train_steps=40 --num_warmup_steps=4 --learning_rate=1e-4 \
  --max_eval_steps=10

show_and_run run_classifier.py "--train_file=$examples/reviews/train.tsv" \
  "--eval_file=$examples/reviews/dev.tsv" "--predict_file=$examples/reviews/test.tsv" \
  "--init_checkpoint=$out/pretrained" "--output_dir=$out/classifier" \
  --do_train --do_eval --do_predict

printf '\nThe predictions, from %s:\n' "$out/classifier/test_predictions.tsv"
cut -f2 "$out/classifier/test_predictions.tsv" | paste - "$examples/reviews/test.tsv"
