"""Reads what the example prints."""

import re

import pytest

from examples import train


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        train.main([*map(str, argv)])
    assert stop.value.code
    return capsys.readouterr().err
