"""The README's example runs as written."""

import re
from pathlib import Path


def test_the_example(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.startswith("100000.0 1 100000.0\n")
