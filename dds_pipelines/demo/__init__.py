"""The example files and the generated data of `dds init --demo`."""

from pathlib import Path

DEMO = Path(__file__).with_name("project")
