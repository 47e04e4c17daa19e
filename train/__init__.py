"""Train and fine-tune Llama-class models. `python -m train --help` lists the commands."""

__all__ = ["api"]
__version__ = "0.2.0"
