# Teach a small chat model to call tools. Its own template ignores tools, so a built-in one replaces it.
output: runs/tool_use
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  chat_template: chatml  # llama3 for a Llama; leave it out if the model's own template renders tools
data:
  train: sample:order_tools.jsonl  # sample data: name your own here, or with data.train=PATH
  eval: 0.1
batch:
  length: 1024
optimizer:
  learning_rate: 2e-4
