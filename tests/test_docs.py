"""Every example in the README and the manual runs, and prints what the page says that it prints."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import esteq

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
# A block of Python, and the block of text straight after it, if there is one.
EXAMPLE = re.compile(r"^```python\n(?P<code>(?s:.*?))^```\n(\n```text\n(?P<output>(?s:.*?))^```$)?", re.M)


def lines(text):
    return [line.rstrip() for line in text.strip().splitlines()]


@pytest.fixture
def figures():
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.mark.usefixtures("figures")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in (README, *MANUAL) if "```python" in page.read_text("utf-8")],
    ids=lambda p: p.name,
)
def test_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python")
    for example in examples:
        above = "\n" * text.count("\n", 0, example.start("code"))  # so that tracebacks name the page's line
        exec(compile(above + example["code"], page, "exec"), namespace)
        printed = capsys.readouterr().out
        if example["output"] is not None:
            assert lines(printed) == lines(example["output"])


def test_the_readme_opens_with_an_example_and_its_output():
    first = EXAMPLE.search(README.read_text("utf-8"))
    assert len(lines(first["code"])) <= 10
    assert first["output"]


def test_the_readme_links_every_page_and_nothing_that_is_missing():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#:]+)[)#]", README.read_text("utf-8"))}
    assert set(MANUAL) - linked == set()
    assert [path for path in linked if not path.exists()] == []


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    assert set(esteq.__all__) - set(re.findall(r"^::: esteq\.(\w+)$", pages, re.M)) == set()


def test_the_demo_reproduces_the_published_effect(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert re.search(r"^effect +3\.44", capsys.readouterr().out, re.M)  # Hernán and Robins report 3.4 kg
