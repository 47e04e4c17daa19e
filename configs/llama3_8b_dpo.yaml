# Preference tuning of Llama 3 8B with LoRA. Set lora=null to train every weight.
output: runs/llama3_8b_dpo
objective: dpo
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
  train: sample:order_pairs.jsonl  # sample data: name your own here, or with data.train=PATH
  max_length: 1024  # the prompt and the longer answer
batch:
  length: 2048
lora:
  rank: 16
dpo:
  beta: 0.1
