import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from elastic.config.load import load_config
from elastic.runs.events import Adopted, Amended, Amendment, Change, RunEnded, SetAside
from elastic.runs.run import Run
from tests.support.cli import elastic
from tests.support.configs import minimal_config
from tests.support.records import attempt, held_run, record_steps

MARKUP = '</title></pre></svg><script>document.title="ran"</script><img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, classes):
        return sum(attributes.get("class") == classes for _, attributes in self.tags)


def report(location, tmp_path):
    assert elastic("report", location, "--to", tmp_path / "out" / "report.html").code == 0
    return tmp_path / "out" / "report.html"


def test_the_page_marks_restarts_and_kept_checkpoints_and_needs_no_other_file(location, tmp_path):
    html = report(location, tmp_path).read_text()
    page = Page(html)
    charts = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert charts == ["Loss", "Learning rate", "Workers", "Tokens a second"]
    assert (page.count("mark kept"), page.count("dot eval")) == (4, 3)
    assert page.count("mark restart") == 2  # once on the loss, once on the throughput
    assert f"goodput{elastic('status', location, '--json').json()['goodput']:.1%}" in page.text
    assert re.findall(r'(?:src|href)="([^"]*)"|url\(|@import', html) == ["data:,"]


def test_a_run_that_has_not_made_a_step_has_a_report(tmp_path):
    with held_run(minimal_config(f"storage={tmp_path}")) as (run, _):
        assert "Nothing has been recorded yet" in report(run.location, tmp_path).read_text()


def test_a_path_that_cannot_be_written_is_bad_input(location, tmp_path):
    result = elastic("report", location, "--to", tmp_path)
    assert result.code == 2 and "cannot write" in result.err


@pytest.fixture
def marked_up(finished, tmp_path):
    """A report with markup in each place that a user's text can reach."""
    config = load_config(
        finished | {"name": "markup", "task": {"note": MARKUP}, "storage": str(tmp_path / "<img>")}
    )
    with held_run(config) as (run, generation):
        for start in (0, 1):
            with attempt(run, generation, start, detail=MARKUP) as recorder:
                record_steps(recorder, [start + 1], eval_loss=2.0, eval_losses={MARKUP: 1.0, "other": 3.0})
        run.append(SetAside(checkpoint=MARKUP, cause=MARKUP), generation)
        run.append(RunEnded(state="failed", step=2, detail=MARKUP), generation)
    return report(run.location, tmp_path)


def assert_markup_stayed_text(page):
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert page.text.count(MARKUP) == 8
    assert "markup: training report" in page.text


def test_users_text_stays_text(marked_up):
    assert_markup_stayed_text(Page(marked_up.read_text()))


@pytest.mark.ray  # Chromium must have no network to find.
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_draws_the_page_with_users_text_as_text(marked_up, tmp_path):
    from PIL import Image

    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = ["headless", *quiet.split(), "disable-sync", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    flags += [f"user-data-dir={tmp_path / 'profile'}", "window-size=1200,900", "enable-logging=stderr"]
    flags += ["dump-dom", f"screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *(f"--{flag}" for flag in flags), marked_up.as_uri()]
    browser = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert_markup_stayed_text(Page(browser.stdout))
    assert ":CONSOLE" not in browser.stderr
    pixels = {
        colour: count for count, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 24)
    }
    assert pixels[(0xD9, 0x6A, 0x0B)] > 300  # the eval loss, drawn across the chart


def test_several_runs_share_each_chart_and_their_differences_are_listed_as_text(tmp_path):
    locations = []
    for storage, lr, first in (("a", 0.125, 1), ("b", 0.5, 3)):
        overrides = (f"storage={tmp_path / storage}", f"optimizer.lr={lr}")
        with held_run(minimal_config(*overrides, task={"note": MARKUP if first > 1 else ""})) as (
            run,
            generation,
        ):
            if first > 1:
                run.append(Adopted(how="import", source=MARKUP, step=first - 1), generation)
            with attempt(run, generation, first - 1) as recorder:
                record_steps(recorder, range(first, 6), loss=lr, eval_loss=lr)
        locations.append(run.location)
    assert elastic("report", *locations, locations[0], "--to", tmp_path / "both.html").code == 0
    page = Page((tmp_path / "both.html").read_text())
    assert [page.count(f"line run{number}") for number in range(3)] == [4, 4, 0]
    assert (page.count("dot run0"), page.count("dot run1"), page.count("mark run1")) == (5, 3, 2)
    assert "optimizer.lr0.1250.5" in page.text and "optimizer.eps" not in page.text
    assert all(location in page.text for location in locations), "runs of one name are told apart"
    assert page.text.count(MARKUP) == 4 and not {tag for tag, _ in page.tags} & {"script", "img"}


def test_several_runs_are_compared_as_they_were_amended(tmp_path):
    changes = {
        "optimizer.lr": Change(before=0.125, after=0.5),
        "data.train": Change(before="a", after=MARKUP),
    }
    course = [Amendment(at_step=2, changes=changes, steps=5)]
    for name in ("plain", "steered"):
        config = minimal_config(f"storage={tmp_path}", f"name={name}", "optimizer.lr=0.125")
        with held_run(config) as (run, generation):
            if name == "steered":
                run.append(Amended(attempt=0, step=0, course=course), generation)
            with attempt(run, generation, 0) as recorder:
                record_steps(recorder, range(1, 6), loss=1, eval_loss=1)
    assert (
        elastic("report", tmp_path / "plain", tmp_path / "steered", "--to", tmp_path / "both.html").code == 0
    )
    page = Page((tmp_path / "both.html").read_text())
    assert (page.count("mark run0"), page.count("mark run1")) == (0, 4)
    assert "optimizer.lr0.1250.5" in page.text and "steered2optimizer.lr=0.5" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img"}


def test_each_metric_has_a_chart_with_a_line_for_each_set_even_with_a_slash_in_its_name(tmp_path):
    names = ["accuracy", "rewards/chosen"]
    metrics = {prefix + name: 0.5 for prefix in ("", "news/", "chat/") for name in names}
    config = minimal_config(f"storage={tmp_path}")
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1, 2], eval_loss=1, eval_metrics=metrics)
    page = Page(report(run.location, tmp_path).read_text())
    charts = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert charts[:4] == ["Loss", *names, "Learning rate"]
    assert all(name in page.text for name in metrics)


def test_keys_that_a_run_is_too_old_to_have_are_not_listed_as_differences(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "runs", tmp_path / "runs")
    old = Run(tmp_path / "runs" / "tiny")
    with held_run(load_config(old.record().config, [f"storage={tmp_path}", "seed=1"])) as (new, _):
        assert elastic("report", old.location, new.location, "--to", tmp_path / "both.html").code == 0
    listed = Page((tmp_path / "both.html").read_text()).text.partition("Settings that differ")[2]
    assert "seed01" in listed and "copy_every" not in listed
