"""The Hugging Face Trainer on a tiny GPT-2. Needs `transformers` and `accelerate`."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

if __name__ == "__main__":
    config = GPT2Config(vocab_size=100, n_positions=32, n_embd=32, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (2048, 32))]
    arguments = TrainingArguments(
        "checkpoints", num_train_epochs=100, save_steps=10, save_total_limit=1, report_to="none"
    )
    Trainer(model, arguments, train_dataset=rows).train()
