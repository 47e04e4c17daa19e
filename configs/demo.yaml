# `make demo`: teach a small chat model to turn an order into a JSON record, on a laptop's CPU.
output: runs/demo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:orders.jsonl
  eval: sample:orders_eval.jsonl
batch:
  length: 512
  global_rows: 1
optimizer:
  learning_rate: 1e-4
run:
  steps: 24
eval:
  scores: [json_match]
  max_new_tokens: 48
