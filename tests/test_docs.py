"""The docs' examples run, their reports are the real ones, and their links lead somewhere."""

import contextlib
import os
import re
import runpy
from pathlib import Path

import pytest

import autodist as ad
from tests.support import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
REPORTS = re.findall(
    r"```py\n(.*?)```\n\n```text\n(.*?)```",
    (jobs.ROOT / "docs/debugging.md").read_text(),
    re.DOTALL,
)


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run_pages(paths):
    """Each page has a folder, names and a random stream of its own."""
    for path in paths:
        with contextlib.chdir(Path(path).parent), ad.fork_rng():
            runpy.run_path(path, run_name="__main__")
        ad.barrier()


@pytest.mark.mpi
def test_the_examples_of_every_page_run_on_4_ranks(tmp_path):
    """A failure's traceback names the page. PAGES=nn,ops runs only those."""
    chosen, paths = os.environ.get("PAGES"), []
    # Importing autodist.torch changes the process, so the pages that do it come last.
    for page in sorted(filter(examples, PAGES), key=lambda p: "autodist.torch" in examples(p)):
        if not chosen or page.stem in chosen.split(","):
            path = tmp_path / page.stem / f"{page.stem}.py"
            path.parent.mkdir()
            path.write_text(examples(page))
            paths.append(str(path))
    assert paths
    jobs.run_function(run_pages, 4, paths)


@pytest.mark.mpi
@pytest.mark.parametrize(("source", "report"), REPORTS, ids=[r[10:30] for _, r in REPORTS])
def test_a_report_is_shown_as_it_prints(source, report, tmp_path):
    env, ranks = dict(re.findall(r"(AUTODIST_\w+)=(\d+)", source)), re.search(r"-n (\d)", source)[1]
    job = jobs.run_source(tmp_path, int(ranks), source, env=env, limit=30)
    assert job.status != 0 and report in job.err.replace(f"{tmp_path}/", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
