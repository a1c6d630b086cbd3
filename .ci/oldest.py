"""Prints pip constraints that hold each requirement of pyproject.toml to the oldest version that it allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if floor := re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement):
            print(f"{floor[1]}=={floor[2]}")
