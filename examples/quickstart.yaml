# What quickstart.sh runs.
model: HuggingFaceTB/SmolLM2-135M
data_path: data/sample-train.jsonl
valid_data_path: data/sample-validation.jsonl
save: runs/quickstart
seq_length: 512
global_batch_size: 1
epochs: 2
lr: 2e-4
lr_warmup_iters: 2
