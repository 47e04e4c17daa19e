"""What the GPU compiler makes of sampling: Llama 3 8B, with 256 sequences of 1,024 tokens on one H100. Nothing is run.

python -m benchmarks.decode_program [FILE for the program's text]
"""

import json
import re
import sys
from pathlib import Path

import jax

from benchmarks.workloads import SHAPES
from model.decoder import Decoder
from model.execution import Execution
from model.sampling.choice import Sampling
from model.sampling.programs import RUN, Programs
from model.sharding import abstract_weight, make_mesh
from train.plan.chips import GIB
from train.plan.flags import sampling_options
from train.plan.sampling import Demand, plan_sampling
from train.plan.targets import compile_only_devices, named_hardware

jax.config.update("jax_platforms", "cpu")
architecture, hardware = SHAPES["8b"], named_hardware("h100-1")
plan = plan_sampling(architecture, architecture.weights, "bfloat16", hardware, Demand(256, 1024, 256 * 512))
mesh = make_mesh(plan.mesh, compile_only_devices(hardware))
weights = {name: abstract_weight(spec, mesh, plan.dtypes[name]) for name, spec in architecture.weights.items()}
model, sampling = Decoder(architecture, weights, mesh, Execution("bfloat16")), Sampling(0.7, top_p=0.9)
programs = Programs(model, plan.size, sampling, [128009], sampling_options(hardware.chip, mesh))
facts = plan.facts()
for name, count in {"read": plan.size.prompt_chunk // RUN, "copy": 256, "decode": 256}.items():
    compiled = programs.compiled(name, count)
    memory, text = compiled.memory_analysis(), compiled.as_text()
    facts[name] = {
        "total_gib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / GIB,
        "temporaries_gib": memory.temp_size_in_bytes / GIB,
        "in_place_gib": memory.alias_size_in_bytes / GIB,
        "other_output_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "host_transfers": len(re.findall(r" (?:outfeed|send)\(|S\(5\)|python_\w*callback", text)),
    }
for file in sys.argv[1:]:
    Path(file).write_text(text)
print(json.dumps(facts))
