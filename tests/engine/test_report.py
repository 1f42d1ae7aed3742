import base64
import io
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from surefoot._engine.report import write_report
from surefoot.metrics import Scores


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts, self.images = html, set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            attributes = dict(attributes)
            assert attributes["src"].startswith("data:image/")
            self.images[attributes["alt"]] = base64.b64decode(attributes["src"].partition(",")[2])

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def report(tmp_path):
    def write(**changes):
        empty = {"facts": {}, "settings": {}, "history": [], "scores": None, "pictures": []}
        write_report(tmp_path / "report.html", **{"title": "Run", "scores_title": "Val", **empty, **changes})
        assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def test_empty_run_has_a_title_and_no_sections(report):
    page = report()
    assert "Run" in page.texts and "section" not in page.tags


def test_shows_scores_facts_and_settings(report):
    per_class = {f"class {index}": {"iou": index / 2, "accuracy": None} for index in range(151)}
    page = report(
        scores=Scores({"miou": 48.25}, per_class),
        facts={"Device": "cpu"},
        settings={"crop": (512, 1024), "amp": True, "weights": None},
    )
    assert {"Val", "mIoU", "48.25", "75.00", "n/a", "cpu", "[512, 1024]", "true", "none"} <= set(page.texts)
    assert [text for text in page.texts if text in per_class] == list(per_class)
    assert 'style="width: 75.0%"' in page.html


def test_one_curve_per_key_even_for_one_point(report):
    page = report(
        history=[
            {"step": 50, "train/loss": 1.25, "train/lr": 0.003},
            {"step": 100, "train/loss": math.nan, "val/miou": 48.2},
        ]
    )
    titles = ["Loss (train)", "Learning rate (train)", "mIoU (val)"]
    assert list(page.images) == [f"{title} by step" for title in titles]
    assert {"1.25", "0.003", "48.2"} <= set(page.texts)


def test_long_history_stays_small_and_keeps_its_spike(report):
    history = [{"step": step, "train/loss": 1 + math.sin(step) / 2} for step in range(100_000)]
    history[51_234]["train/loss"] = 80.0
    page = report(history=history)
    assert len(page.html) < 100_000
    assert "80" in set(ElementTree.fromstring(page.images["Loss (train) by step"]).itertext())


def test_pictures_are_embedded_at_a_capped_width(report):
    rgb = np.full((400, 6400, 3), (200, 100, 20), dtype=np.uint8)
    page = report(pictures=[("a.png", rgb)], legend=[("road", (128, 64, 0))])
    picture = Image.open(io.BytesIO(page.images["a.png"]))
    assert (picture.format, picture.size) == ("JPEG", (1600, 100))
    assert picture.getpixel((0, 0)) == pytest.approx((200, 100, 20), abs=3)
    assert "#804000" in page.html


def test_names_stay_text_and_nothing_is_fetched(report):
    name = '"><script>é & {{ 1 }} $x^$</script>'
    page = report(
        title=name,
        facts={name: name},
        settings={name: name},
        history=[{"step": 1, name: 1.0}],
        scores=Scores({"miou": 1.0}, {name: {"iou": 1.0}}),
        scores_title=name,
        pictures=[(name, np.zeros((2, 2, 3), dtype=np.uint8))],
        picture_note=name,
        legend=[(name, (0, 0, 0))],
    )
    assert page.texts.count(name) == 11 and name in page.images
    assert not {"script", "link"} & page.tags
    assert not re.search(r"https?:|url\(|@import", page.html)


def test_undecodable_file_name_does_not_stop_the_report(report):
    assert "caf?.png" in report(facts={"File": "caf\udce9.png"}).texts
