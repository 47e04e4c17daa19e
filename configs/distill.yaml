# A small chat model learns from a larger one, which corrects the small one's own answers token by token.
output: runs/distill
objective: distill
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  architecture:
    layers: 30
    hidden_size: 576
    heads: 9
    kv_heads: 3
    mlp_size: 1536
    vocab_size: 49152
    tied_head: true
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  architecture:
    layers: 32
    hidden_size: 960
    heads: 15
    kv_heads: 5
    mlp_size: 2560
    vocab_size: 49152
    tied_head: true
    rope_theta: 100000
    max_positions: 8192
  max_new_tokens: 24
data:
  train: sample:orders.jsonl  # only the prompts are read
  eval: sample:orders_eval.jsonl
batch:
  length: 256
  global_rows: 4  # prompts in an update
optimizer:
  learning_rate: 5e-5
run:
  steps: 20
