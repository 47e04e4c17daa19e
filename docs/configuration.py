"""Prints configuration.md from the schema. `make docs` writes it."""

import dataclasses
import json

from model.architecture import Architecture
from model.config import DeltaNetSizes, MoEConfig, RopeScaling
from train.config.load import schema_keys
from train.config.values import nested_types

OPENING = """\
# Configuration

<!-- Written by `make docs` from train/config/schema.py. -->

A configuration is a YAML file of at most 1 MiB. `--config` takes a path or the bare name of a shipped recipe,
and `KEY=VALUE` overrides a dotted key with a YAML value. Relative paths start at the working folder.

```sh
podtune init HuggingFaceTB/SmolLM2-135M-Instruct
podtune preview --config tiny.yaml data.loss_on=all
```

A run saves its configuration as `config.yaml`, with each `auto` as the value that it became. `data.too_long`
stays `auto` only if it both split text and dropped conversations.

`batch` decides which rows make an update; `parallel` changes only speed and memory. With no size set, an epoch
has about 200 updates, each of up to a million tokens,
by [these rules](improving.md#the-defaults). An update never crosses the end of an epoch, and the
last, short one is trained. `sample:NAME` as a data path is a file of `configs/samples/`.

| Exit status | Meaning |
|---|---|
| 0 | Finished |
| 2 | Bad configuration, or bad or damaged input. The message names the cause and the remedy |
| 75 | A signal, a lost host, or a temporary fault of a bucket, the Hub or a disk. Run the same command again |
| 1 | Anything else, such as five non-finite updates in a row, or no room for a checkpoint |

## Keys

| Key | Default | Meaning |
|---|---|---|"""


def _fields(kind: type) -> str:
    return ", ".join(
        f"`{field.name}`" + ("" if field.default is dataclasses.MISSING else f" ({json.dumps(field.default)})")
        for field in dataclasses.fields(kind)
    )


def _choices(name: str, field) -> str:
    """The words that a key may be, where its description does not name them all."""
    words = list(dict.fromkeys(each for each in nested_types(field.annotation) if isinstance(each, str)))
    if name.endswith(("fields", "format", "targets")):  # these take several
        return ""
    if all(word == "auto" or f"`{word}`" in field.description for word in words) or len(words) < 2:
        return ""
    return f"One of {', '.join(f'`{word}`' for word in words)}. "


def page() -> str:
    lines = [OPENING]
    for name, field in schema_keys():
        if field.description and not name.startswith("data.eval."):
            default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
            key = name.replace("data.train.", "data.train[].")
            lines.append(f"| `{key}` | {default} | {_choices(name, field)}{field.description} |")
    lines += ["", "## `model.architecture`", "", f"{_fields(Architecture)}.", ""]
    lines += ["Defaults are in brackets, and a `head_dim` of 0 is `hidden_size / heads`.", ""]
    lines[-2] += " `model/config.py` explains each."
    lines += ["`mixers` is a pattern of `global`, `local` and `delta` layers, which is repeated.", ""]
    lines += [f"`rope_scaling` has {_fields(RopeScaling)}."]
    lines += ["`kind` is `linear`, `llama3`, `yarn`, `longrope` or `proportional`.", ""]
    lines += [f"`delta_net` has {_fields(DeltaNetSizes)}.", ""]
    return "\n".join([*lines, f"`mixture` has {_fields(MoEConfig)}.", ""])


if __name__ == "__main__":
    print(page(), end="")
