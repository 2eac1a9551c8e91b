import json
import sys
from xml.etree import ElementTree

from benchmarks import plot


def test_a_gpu_row_has_a_bar_for_each_timed_column_and_for_its_floor(tmp_path, monkeypatch):
    timed = {"pdserve": {"ms": 4.0, "floor_ms": 2.0}, "a <peer>": {"ms": 8.0, "floor_ms": 2.0}}
    failed = {"down": {"ms": None, "floor_ms": None}}
    results, svg = tmp_path / "results.json", tmp_path / "plot.svg"
    results.write_text(json.dumps({"rows": {"decode-1": timed | failed, "prefill-1k": failed}}))
    monkeypatch.setattr(sys, "argv", ["plot", str(results), str(svg)])
    plot.main()
    drawn = ElementTree.parse(svg)
    assert [float(bar.get("width")) for bar in drawn.findall(".//{*}g/{*}rect")] == [95, 190, 47.5]
    names = [text.text for text in drawn.findall(".//{*}text[@text-anchor]")]
    assert names == ["pdserve", "a <peer>", "floor"]
