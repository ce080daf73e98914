"""The examples of training learn."""

import re
import sys
from xml.etree import ElementTree

import partial_fc
import train_gpt


def test_partial_fc():
    assert partial_fc.main(steps=300) > 0.9


def test_gpt(tmp_path, monkeypatch, capsys):
    text, plot = tmp_path / "text", tmp_path / "loss.svg"
    text.write_text("It was the best of times, it was the worst of times. " * 20)
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", str(text), "--steps", "60", "--plot", str(plot)])
    train_gpt.main()
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
    assert len(ElementTree.parse(plot).find("{*}polyline").get("points").split()) == 60
