"""Reads [[folder, ids, chat], ...] and prints what transformers 4 makes of each folder."""

import io
import json
import logging
import sys

import torch
import transformers

assert transformers.__version__.startswith("4.")
results, log = [], io.StringIO()
transformers.logging.add_handler(logging.StreamHandler(log))
for folder, ids, chat in json.load(sys.stdin):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    results.append(
        {
            "logits": model.eval()(torch.tensor(ids)).logits.tolist(),
            "chat": tokenizer.apply_chat_template(chat),
            "text": tokenizer.encode(chat[0]["content"]),
            "doubts_the_regex": "fix_mistral_regex" in log.getvalue(),
            "stop_ids": model.generation_config.eos_token_id,
        }
    )
print(json.dumps(results))
