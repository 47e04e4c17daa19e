output: run
cache: cache
shards: shards
model:
  architecture: {layers: 1, hidden_size: 4, heads: 1, kv_heads: 1, mlp_size: 4, vocab_size: 264}
tokenizer: {source: bytes}
data:
  train: [{path: colours.txt, weight: 2}, {path: numbers.txt, weight: 1}]
  mix_by: tokens
batch: {length: 12}
