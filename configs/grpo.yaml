# Learn from a reward on a CPU: a small chat model is asked for the last of three words, and nothing else.
output: runs/grpo
objective: grpo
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
data:
  train: sample:last_word.jsonl
  eval: 0.1
grpo:
  rewards: ["sample:last_word.py:last_word"]  # or a built-in one, such as number_match
  prompts: 4
  group: 8
  max_new_tokens: 12
batch:
  length: 256
optimizer:
  learning_rate: 2e-5
  schedule: constant
  warmup_steps: 0
run:
  steps: 20
