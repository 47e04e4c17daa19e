"""The commands and their options. Each imports what it needs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from train import __version__
from train.errors import ConfigError

if TYPE_CHECKING:
    from train.config.schema import Config

app = typer.Typer(
    help="Train and fine-tune Llama-class models. Without a command, it trains: podtune --config FILE",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
ConfigFile = Annotated[str, typer.Option("--config", metavar="FILE", help="A path, or a shipped recipe's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as run.steps=100.")]
Source = Annotated[str, typer.Argument(help="A Hub id, a model folder, a run's folder or one of its checkpoints.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def _load(file: str, overrides: list[str] | None) -> "Config":
    from train.config.load import parse_overrides
    from train.run.record import load_for_its_output

    return load_for_its_output(file, parse_overrides(overrides or ()))


def _join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    from train.hosts import cluster, process

    process.configure_process()
    cluster.join(coordinator, processes, process_id)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"podtune {__version__}")
        raise typer.Exit


@app.callback()
def _before_each_command(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    from data.storage.files import configure_buckets

    configure_buckets()


@app.command()
def train(
    file: ConfigFile,
    overrides: Overrides = None,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens.")] = None,
    processes: Annotated[int | None, typer.Option(help="How many processes take part.")] = None,
    process_id: Annotated[int | None, typer.Option(help="Which of them this is, from 0.")] = None,
) -> None:
    """Train, or resume the run in the output folder."""
    config = _load(file, overrides)
    from train.commands.train import train
    from train.run.record import check_output_of

    if not any(each.startswith("output=") for each in overrides or ()):
        check_output_of(file, config)
    _join(coordinator, processes, process_id)
    train(config)


@app.command()
def init(source: Annotated[str, typer.Argument(help="A model, or an Eole config.json.")]) -> None:
    """Print a starter configuration."""
    from train.commands.init import starter_config

    sys.stdout.write(starter_config(source))


@app.command()
def preview(
    file: ConfigFile,
    overrides: Overrides = None,
    examples: Annotated[str | None, typer.Option(metavar="N|all", help="Default: 3, or all with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is trained on, and fill the token cache."""
    config = _load(file, overrides)
    examples = examples or ("all" if as_json else "3")
    if examples != "all" and not examples.isdecimal():
        raise ConfigError(f"--examples takes a number or `all`, not {examples!r}.")
    from train.commands.preview import preview_config

    preview_config(config, None if examples == "all" else int(examples), as_json)


@app.command()
def prepare(
    file: ConfigFile,
    overrides: Overrides = None,
    part: Annotated[str, typer.Option(metavar="I/N", help="This is machine I of N, from 0 or from 1.")] = "1/1",
) -> None:
    """Tokenise a large corpus into shards, which training then reads in place. The same command resumes."""
    config = _load(file, overrides)
    from train.commands.prepare import parse_part, prepare_shards

    prepare_shards(config, *parse_part(part))


@app.command()
def plan(
    file: ConfigFile,
    overrides: Overrides = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A[,B]...",
            help="Such as v6e-8, h100-8, p5.48xlarge or CHIP.yaml. Several are ranked. Default: this machine.",
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="CHIP=N", help="For an hour of a chip, as h100=2.50, or of an instance. Repeat it."),
    ] = None,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each compiled program's text here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether the run fits a machine and how it would run there, or rank several machines by cost."""
    config, targets = _load(file, overrides), ",".join(target or ())
    from train.commands.plan.ranking import show_ranking
    from train.commands.plan.report import show_plan

    if "," not in targets:
        show_plan(config, targets or None, price or (), as_json, dump)
    elif dump:
        raise ConfigError("--dump takes one target, since a ranking compiles nothing.")
    else:
        show_ranking(config, targets.split(","), price or (), as_json)


@app.command()
def check(
    folder: Annotated[str | None, typer.Option(help="Where to try a checkpoint. Default: a temporary folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Test and time this machine's accelerators. It downloads nothing."""
    from train.commands.check.report import check_machine

    _join()
    check_machine(as_json, folder)


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN] [KEY=VALUE]...", help="A run's folder.")
    ] = None,
    file: Annotated[
        str | None, typer.Option("--config", metavar="FILE", help="Score its model.source instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the loss and the scores of a run's model on its held-out data."""
    from train.commands.evaluate import evaluate, show_results
    from train.config.load import parse_overrides
    from train.run.measured import config_of_run

    if not (file or arguments):
        raise ConfigError("Name a run's folder, or give --config FILE.")
    run, *overrides = arguments or [""]
    config = _load(file, arguments) if file else config_of_run(run, parse_overrides(overrides))

    _join()
    show_results(evaluate(config), as_json)


@app.command()
def generate(
    source: Source,
    prompt: Annotated[str | None, typer.Option(help="A user's message. With no prompt, it is a chat.")] = None,
    file: Annotated[str | None, typer.Option("--input", metavar="FILE", help="Prompts, in any form of data.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An image for the prompt. Repeat it for more.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="For prompts that have none. Default: the model's.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: up to the model's length.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=2**16, help="Answers to each prompt.")] = 1,
    log_probs: Annotated[bool, typer.Option("--log-probs", help="With --json, add each token's.")] = False,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same samples. Default: a new one.")] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Take its fields, system prompt and template. Default: the run's."),
    ] = None,
    dtype: Annotated[str, typer.Option(help="bfloat16 or float32.")] = "auto",
    attention: Annotated[str, typer.Option(help="The kernels: flash, splash, cudnn or blockwise.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Answer prompts, or chat. A classifier labels texts, and a reward model scores them."""
    settings = _load(config, None) if config else None
    from train.commands.generate import generate

    _join()
    generate(
        source,
        prompt,
        file,
        as_json,
        system,
        settings,
        image or [],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        dtype=dtype,
        seed=seed,
        samples=samples,
        log_probs=log_probs,
        attention=attention,
    )


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="The runs' folders.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page, with curves.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what differs in the settings of runs, and in their results."""
    from train.commands.compare import compare_runs

    compare_runs(runs, as_json, html)


@app.command()
def sweep(
    file: ConfigFile,
    overrides: Overrides = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=[A,B]", help="May be repeated. Default: three learning rates.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train with several settings, each in a folder of the output, and say which is best. The same command resumes."""
    from train.config.load import parse_overrides

    settings, ranges = parse_overrides(overrides or ()), parse_overrides(vary or ())
    if len(ranges) < len(vary or ()):
        raise ConfigError("--vary names a key twice. Put all of its values in one list.")
    from train.commands.sweep import sweep

    _join()
    sweep(file, settings, ranges, as_json)


@app.command()
def inspect(run: Annotated[str, typer.Argument(help="A run's folder.")], as_json: AsJson = False) -> None:
    """List a run's training examples, those that look wrong first."""
    from train.commands.inspect import inspect_run

    inspect_run(run, as_json)


@app.command()
def convert(
    source: Source,
    dest: Annotated[str, typer.Argument(help="The folder to create.")],
    to: Annotated[
        Literal["orbax", "hf", "eole", "peft", "gguf"],
        typer.Option(metavar="FORMAT", help="hf, gguf, eole, orbax, or peft for a LoRA run's adapter."),
    ],
    dtype: Annotated[
        str | None,
        typer.Option(help="bfloat16, float16 or float32; by default as stored. For gguf: q8_0 (default), bf16, q4_0."),
    ] = None,
    max_positions: Annotated[int | None, typer.Option(min=1, help="The context length to record.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is at DEST.")] = False,
) -> None:
    """Convert a model to another format, in little memory."""
    from train.convert import convert

    convert(source, dest, to=to, dtype=dtype, max_positions=max_positions, overwrite=overwrite)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it. All of it can be made again.")] = False,
    file: Annotated[
        str | None, typer.Option("--config", metavar="FILE", help="Take its cache. Default: the usual.")
    ] = None,
) -> None:
    """Show the size of the cache of tokens, records and compiled programs."""
    from train.commands.cache import show_cache

    show_cache(_load(file, None).cache if file else "auto", clear)
