"""PEFT's example by hand: batches of similar length, so less padding."""

from shared import run_script, set_defaults
from transformers import TrainingArguments

set_defaults(TrainingArguments, "__init__", train_sampling_strategy="group_by_length")
run_script()
