"""Reads {"convert": [[source, dest], ...], "run": [[folder, ids, text], ...]} and prints what Eole predicts."""

import argparse
import contextlib
import json
import sys

import torch
from eole.bin.convert.convert_HF import LlamaHFConverter
from eole.config.run import PredictConfig
from eole.inference_engine import InferenceEnginePY

work, results = json.load(sys.stdin), []
with contextlib.redirect_stdout(sys.stderr), torch.no_grad():
    LlamaHFConverter.add_args(parser := argparse.ArgumentParser())
    for source, dest in work["convert"]:
        LlamaHFConverter.run(parser.parse_args(["--model_dir", source, "--output", dest, "--dtype", "fp32"]))
    for folder, ids, text in work["run"]:
        config = PredictConfig(model_path=folder, src="", self_attn_backend="pytorch", beam_size=1, max_length=4)
        engine = InferenceEnginePY(config)
        model = engine.predictor.model
        model.decoder.dynamic_shapes = True  # a mask of the input's size, since there is no cache yet
        hidden, *_ = model(torch.tensor(ids), None, None)
        text_ids, _ = engine.transforms["huggingface_tokenize"].tokenize_string(text)
        *_, answers = engine.infer_list([text])
        results.append({"logits": model.generator(hidden).tolist(), "text": text_ids, "answers": len(answers)})
print(json.dumps(results))
