# DPO on the model of quickstart.sh. It learns to prefer a plain answer to a padded or evasive one.
model: runs/quickstart
objective: dpo
data_path: data/sample-preferences.jsonl
split: 80,20
save: runs/preferences
seq_length: 256
global_batch_size: 1
epochs: 4
lr: 1e-5
