"""Fine-tunes a BERT-base with random weights on random tokens, with the Trainer's defaults."""

import os

import torch
import transformers

is_small = os.environ.get("STAGE_SCALE") == "small"
sizes = {"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 192} if is_small else {}
transformers.set_seed(0)
model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
tokens = torch.randint(1000, 30_000, (8192, 16 if is_small else 128))
samples = [{"input_ids": row, "labels": int(row[0]) % 2} for row in tokens]
arguments = transformers.TrainingArguments(
    output_dir="trained",
    per_device_train_batch_size=32,
    max_steps=200 if is_small else 5000,
    save_strategy="no",
    report_to="none",
)
transformers.Trainer(model=model, args=arguments, train_dataset=samples).train()
