# Teaching Mixtral 8x7B a new language with QLoRA, across nodes. The tokenizer is Mixtral's own
# with the new language's tokens added; the embedding and the head grow to match, and train whole.
# Some text in the old languages keeps them from being forgotten.
#
# Start it with a script in launch/, and give your own tokenizer and text.
model: mistralai/Mixtral-8x7B-v0.1
tokenizer: tokenizers/extended
data_path: [0.9, "corpus/new-language/*.jsonl.gz", 0.1, "corpus/replay/*.jsonl.gz"]
split: "999,1"
save: runs/mixtral-new-language
seq_length: 4096
global_batch_size: 256
epochs: 1
lr: 1e-4
min_lr: 1e-5
lr_warmup_fraction: 0.01
adam_beta2: 0.95
lora_rank: 64
lora_alpha: 128
lora_target_modules: [all-linear, gate]
modules_to_save: [embed_tokens, lm_head]
quantize: nf4
router_aux_loss_coef: 0.02
zero_stage: 2
checkpoint_activations: true
eval_interval: 200
save_interval: 200
save_total_limit: 3
