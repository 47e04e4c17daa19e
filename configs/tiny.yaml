# A toy model from random weights. It needs no network and trains in seconds.
output: runs/tiny
model:
  architecture: {layers: 2, hidden_size: 64, heads: 4, kv_heads: 2, mlp_size: 128, vocab_size: 264, max_positions: 256}
tokenizer:
  source: bytes
data:
  train: sample:orders.jsonl
  eval: sample:orders_eval.jsonl
batch:
  length: 256
  global_rows: 8
optimizer:
  learning_rate: 3e-3
