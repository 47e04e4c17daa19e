# LoRA on Llama 3 8B, for one TPU v6e chip or one GPU of 24 GB or more.
output: runs/llama3_8b_lora
model:
  source: meta-llama/Meta-Llama-3-8B-Instruct  # gated: accept its licence on the Hub, or name a folder
  architecture:
    layers: 32
    hidden_size: 4096
    heads: 32
    kv_heads: 8
    mlp_size: 14336
    vocab_size: 128256
    rope_theta: 500000
    norm_eps: 1e-5
    max_positions: 8192
  compute_dtype: bfloat16
data:
  train: sample:orders.jsonl  # sample data: name your own here, or with data.train=PATH
batch:
  length: 2048
lora:
  rank: 16
  targets: all
