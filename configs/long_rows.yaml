# A full fine-tune of Llama 3.1 8B on examples of up to 131,072 tokens, for eight H100s.
output: runs/long_rows
model:
  source: meta-llama/Llama-3.1-8B-Instruct  # gated: accept its licence on the Hub, or name a folder
  architecture:
    layers: 32
    hidden_size: 4096
    heads: 32
    kv_heads: 8
    mlp_size: 14336
    vocab_size: 128256
    max_positions: 131072
data:
  train: sample:orders.jsonl  # sample data: name your own here, or with data.train=PATH
batch:
  length: 131072
  global_rows: 4
