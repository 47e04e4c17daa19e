"""Progress: a bar on a terminal, plain lines elsewhere."""

import time
from collections import deque
from typing import Any

from train import console
from train.plan.hardware import Hardware
from train.run.health import peak_memory_gib

LINE_SECONDS = 5
RECENT_UPDATES = 20
BAR_WIDTH = 12  # so that the line fits 80 columns


class ProgressBar:
    def __init__(
        self, status: console.Status, done: int, steps: int, hardware: Hardware, flops_per_token: float
    ) -> None:
        self._steps, self._hardware, self._flops_per_token = steps, hardware, flops_per_token
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_UPDATES)
        self._said_at = -float(LINE_SECONDS)
        self._status = status
        status.line = self._bar(done)

    def _bar(self, step: int) -> str:
        filled = BAR_WIDTH * step // self._steps
        return f"{'━' * filled}{'·' * (BAR_WIDTH - filled)} {step}/{self._steps}"

    def _tokens_per_second(self) -> float:
        return sum(line["tokens"] for line in self._recent) / sum(line["seconds"] for line in self._recent)

    def update(self, line: dict[str, Any]) -> None:
        self._recent.append(line)
        step, loss = line["step"], "skipped" if "skipped" in line else f"loss {line['loss']:.4f}"
        if line.get("reward") is not None:
            loss = f"reward {line['reward']:.3f}" + (", skipped" if "skipped" in line else "")
        left = (self._steps - step) * sum(line["seconds"] for line in self._recent) / len(self._recent)
        text = f"{loss}  {self._tokens_per_second():,.0f} tokens/s  {console.duration(left)} left"
        self._status.line = f"{self._bar(step)}  {text}"
        is_due = not console.has_terminal() and time.monotonic() > self._said_at + LINE_SECONDS
        if is_due or step == self._steps:
            self._said_at = time.monotonic()
            console.say(f"step {step}/{self._steps}  {text}  rate {line['learning_rate']:.3g}")

    def close(self) -> None:
        if self._recent:
            speed, hardware = self._tokens_per_second(), self._hardware
            utilisation = f", {speed * self._flops_per_token / hardware.flops:.1%} MFU" if hardware.rated else ""
            memory = f"peak memory {peak_memory_gib():.2f} GiB"
            console.say(f"Speed: {speed / hardware.chips:,.0f} tokens/s a chip{utilisation}; {memory}")
