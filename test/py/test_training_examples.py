"""The examples of training learn."""

import re
import sys
from xml.etree import ElementTree

import partial_fc
import train_gpt


def test_partial_fc():
    assert partial_fc.main(steps=300) > 0.9


def test_gpt(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "loss.svg"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--steps", "60", "--plot", str(plot)])
    train_gpt.main()
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
    assert len(ElementTree.parse(plot).find("{*}polyline").get("points").split()) == 60
