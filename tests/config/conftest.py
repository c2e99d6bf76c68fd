import re
import shlex
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"


@pytest.fixture(scope="session")
def read_example():
    """Returns a function that finds a section's code block. A command is split into arguments."""

    def read(heading, language):
        section = PAGE.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
        (code,) = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
        return shlex.split(code.replace("\\\n", ""))[1:] if language == "sh" else code

    return read
