"""The manual's code, the examples and the notebooks. The Ray example is in test_ray.py."""

import itertools
import json
import re
import runpy
from pathlib import Path

import pytest
import stablehlo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def figures_of(monkeypatch, capsys):
    """Runs an example, and returns the numbers that it prints after colons."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name))
        return list(map(float, re.findall(r": (\d+\.?\d*)", capsys.readouterr().out)))

    return run


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def needs_libtpu(source):
    return ".compile().memory_analysis" in source


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_page_s_links_and_code_work(page, emulated_tpu):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()
    names = {}
    for source in itertools.filterfalse(needs_libtpu, code_of(page)):
        exec(source, names)


@pytest.mark.libtpu
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(needs_libtpu, code_of(page)))], ids=lambda p: p.name
)
def test_a_page_s_code_that_needs_libtpu_works(page, emulated_tpu):
    names = {}
    for source in code_of(page):
        exec(source, names)


@pytest.mark.slow
@pytest.mark.lowered
def test_dlrm_v4_is_planned_and_lowered(monkeypatch):
    monkeypatch.setattr("sys.argv", ["dlrm_v4.py"])
    names = runpy.run_path(str(ROOT / "examples" / "dlrm_v4.py"), run_name="__main__")
    plan, program = names["plan"], stablehlo.Program(names["program"])
    assert f"mhlo.num_partitions = {plan.topology.num_devices} " in program.text
    assert program.counts[stablehlo.UPDATE]
    # MLPerf counts 315.7 GFLOP for a sample, with half of the causal scores; we compute all.
    per_sample = plan.whole_step.tower.flops * plan.topology.num_devices / plan.batch_size
    assert per_sample == pytest.approx(315.7e9 + 180.4e9, rel=0.02)


def test_the_manual_includes_every_example():
    page = (ROOT / "docs" / "examples.md").read_text()
    included = re.findall(r'^--8<-- "(.+)"$', page, re.MULTILINE)
    assert {ROOT / name for name in included} == set(ROOT.glob("examples/*.py"))


@pytest.mark.parametrize("name", ["getting_started", "reading_a_plan"])
def test_a_notebook_s_cells_and_assertions_hold(name, quick_xla):
    cells, names = json.loads((ROOT / "examples" / f"{name}.ipynb").read_text())["cells"], {}
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert any("assert" in source for source in code)
    for source in code:
        exec(source, names)


def test_the_one_import_example_learns(figures_of, quick_xla):
    *_, eager, compiled = figures_of("one_import.py")
    assert compiled < 0.05 < eager


@pytest.mark.slow
def test_dcn_nears_the_best_linear_model_on_criteo(figures_of, shared_data):
    assert figures_of("criteo_dcn.py", shared_data / "criteo" / "criteo.tsv")[0] > 0.74


@pytest.mark.slow
def test_two_towers_beat_popularity(figures_of, shared_data):
    towers, popularity = figures_of("two_tower.py", shared_data / "movielens" / "ratings.csv")
    assert towers > popularity + 0.03


@pytest.mark.slow
def test_the_sequence_model_learns_in_one_program(figures_of, log):
    assert figures_of("sequence.py")[0] > 0.95
    assert not [line for line in log if "Recompiling" in line]


def test_22_tib_fit_a_pod(figures_of):
    gibibytes, _ = figures_of("plan_22_tib.py")
    assert 22 < gibibytes < 0.9 * 95
