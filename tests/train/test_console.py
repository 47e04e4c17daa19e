import os
import pty
import re
import subprocess
import sys

from tests.train.support import environment

WORK = """
import time
from train import console
with console.working("loading the weights"):
    time.sleep(0.4)
    with console.working("answering " + "very " * 20 + "many prompts") as status:
        console.say("A line")
        time.sleep(0.4)
print("{}")
"""


def test_slow_work_shows_one_line_that_fits_80_columns_and_leaves_standard_output_alone():
    ours, theirs = pty.openpty()
    variables = environment(COLUMNS="80", TERM="xterm")
    done = subprocess.run(
        [sys.executable, "-c", WORK], env=variables, stdout=subprocess.PIPE, stderr=theirs, check=True
    )
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d?;]*\w", "", os.read(ours, 2**16).decode()))
    os.close(ours)
    os.close(theirs)
    assert done.stdout == b"{}\n" and "A line" in lines and max(map(len, lines)) == 80
    assert "Loading the weights  0:00:00" in lines
