"""`placedc explain --html`, and a plan in a notebook."""

import json
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import placedc as pc
from placedc.cli.main import main

AWKWARD = "<i>a&amp;\"b\"'c'<script>"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)

    def forward(self, x):
        return self.down(self.up(x)).tanh()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = nn.Sequential(*(Layer() for _ in range(32))), nn.Linear(4, 6, bias=False)

    def forward(self, x):
        return self.last(self.layers(x)).cumsum(1)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.rows = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.rows += [[]] if tag == "tr" else []

    def handle_data(self, text):
        self.texts.append(text)
        if self.tags and self.tags[-1][0] == "td":
            self.rows[-1].append(text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("report"), {"*.up.weight": "S(0)", "last.weight": "S(0)"}
    entries = {AWKWARD: ((torch.randn(3, 4),), {})}
    plan = pc.compile(Deep(), entries=entries, placement="cpu:0,1", sbp=splits)
    # torch.export cannot trace a module that has such a name, but a plan may come from anywhere.
    parts = plan.manifest.entries[0].overview.parts
    parts[:] = [part._replace(module=AWKWARD) if part.module == "last" else part for part in parts]
    plan.save(folder / "a<b>&.plan")
    assert main(["explain", str(folder / "a<b>&.plan"), "--html", str(folder / "page.html")]) == 0
    return folder


def test_the_page_gives_each_boxing_and_replicated_op_and_folds_layers(folder):
    page = Page((folder / "page.html").read_text())
    reduced, gathered = (next(row for row in page.rows if kind in row) for kind in ("all-reduce", "all-gather"))
    assert reduced[:4] == ["32", "all-reduce", "96 B", "float32[3, 4]"] and reduced[4].startswith("test_report.py:")
    assert reduced[5] == "matmul in layers.*.down gives it as P(sum), and tanh in layers.* needs it as B"
    assert gathered[5] == "matmul in last gives it as S(1), and scan needs it as B"
    assert ["1", "scan", "float32[3, 6]", "S(1)"] in [row[:4] for row in page.rows]
    assert "layers.0 and 31 alike " in page.texts and "Predicted schedule" in page.texts
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_names_stay_text_and_32_layers_fit_a_screen(folder):
    """The page itself may run no script, so it is measured from a page that frames it."""
    (folder / "frame.html").write_text(
        """<iframe src="page.html" width=1280 height=200></iframe><pre></pre><script>
        onload = () => {
          const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
          document.querySelector("pre").textContent = JSON.stringify({
            text: page.body.innerText, titles: all("[title]").map(x => x.title), injected: all("i, b, script").length,
            width: page.documentElement.scrollWidth, height: page.documentElement.scrollHeight,
            colours: [...new Set(all(".part .sbp").map(x => getComputedStyle(x).backgroundColor))],
            fetched: frames[0].performance.getEntriesByType("resource").length});
        }</script>"""
    )
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    command = ["chromium", *flags, (folder / "frame.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(next(text for text in Page(dumped).texts if text.startswith("{")))
    assert seen["text"].startswith("a<b>&.plan") and seen["text"].count(AWKWARD) == 2
    assert any(title.startswith(f"{AWKWARD}: matmul") for title in seen["titles"])
    assert (seen["injected"], seen["fetched"], len(seen["colours"])) == (0, 0, 3)
    assert seen["width"] <= 1280 and seen["height"] <= 1080


def test_a_trace_gives_a_measured_schedule(folder, capsys):
    plan, trace, page = (str(folder / name) for name in ("a<b>&.plan", "trace.json", "measured.html"))
    assert main(["bench", plan, "--seconds", "0.01", "--threads", "2", "--trace", trace]) == 0
    assert main(["explain", plan, "--html", page, "--trace", trace]) == 0
    parsed, recorded = Page((folder / "measured.html").read_text()), json.loads((folder / "trace.json").read_text())
    assert {"Measured schedule", "cpu:0, thread 0", "cpu:1, thread 0"} <= set(parsed.texts)
    bars = [tag for tag, attributes in parsed.tags if tag == "div" and attributes.get("class") in ("even", "odd")]
    assert len(bars) == sum(event["ph"] == "X" for event in recorded["traceEvents"])

    recorded["traceEvents"][0]["args"]["name"] = "cpu:7"
    for text, message in ((json.dumps(recorded), "a trace of another plan"), ("[1]", "is not a trace")):
        (folder / "trace.json").write_text(text)
        assert main(["explain", plan, "--html", page, "--trace", trace]) == 1
        assert message in capsys.readouterr().err


def test_a_notebook_shows_a_summary(folder):
    _, row = Page(pc.Plan.open(folder / "a<b>&.plan")._repr_html_()).rows
    assert row[:6] == [AWKWARD, "2", "1", "1", "33", "3.1 KiB"]
