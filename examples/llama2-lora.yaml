# Llama 2 7B with LoRA on one small GPU. In nf4 the base takes about 4 GB; with 24 GB of memory,
# add --quantize none.
#
#   pulse-train train --config examples/llama2-lora.yaml --data-path YOUR_DIALOGUES
model: meta-llama/Llama-2-7b-hf
data_path: data/sample-train.jsonl
split: "95,5"
save: runs/llama2-lora
add_bos: true
seq_length: 2048
global_batch_size: 8
epochs: 3
lr: 2e-4
lr_warmup_fraction: 0.03
weight_decay: 0
lora_rank: 16
lora_alpha: 32
quantize: nf4
checkpoint_activations: true
eval_interval: 100
save_interval: 100
save_total_limit: 2
load_best_model_at_end: true
