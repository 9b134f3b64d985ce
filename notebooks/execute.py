"""Run the notebooks from top to bottom. An error or a warning in any cell is a failure.

Usage: python notebooks/execute.py [--write] [NOTEBOOK ...]
"""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

HERE = Path(__file__).parent


def execute(path):
    """The notebook with fresh outputs, and with nothing in it that depends on the machine."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent, env=os.environ | {"TQDM_DISABLE": "1"})
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def warnings_in(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [o.text for o in outputs if o.get("name") == "stderr" and "Warning" in o.text]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    parser.add_argument("--write", action="store_true", help="store the outputs in the notebooks")
    arguments = parser.parse_args()
    failed = False
    for path in arguments.notebooks:
        started = time.perf_counter()
        try:
            notebook = execute(path)
            faults = warnings_in(notebook)
        except CellExecutionError as error:
            faults = [str(error)]
        outcome = "FAILED" if faults else "ok"
        print(
            f"{path.name}: {outcome} in {time.perf_counter() - started:.0f} s", *faults, sep="\n", flush=True
        )
        failed |= bool(faults)
        if arguments.write and not faults:
            nbformat.write(notebook, path)
    sys.exit(failed)


if __name__ == "__main__":
    main()
