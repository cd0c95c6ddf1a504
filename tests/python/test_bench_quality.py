"""The table and the plot of bench.quality."""

from xml.etree import ElementTree

from bench.quality import POOLED, QUANTISED, Point, draw, report

POINTS = {"a<b>&c": [Point("int8", QUANTISED, 4096, 20, 0.01), Point("mean", POOLED, 1024, 900, 4)]}


def test_a_smaller_and_worse_model_is_drawn_left_and_above():
    svg = ElementTree.fromstring(draw(POINTS))
    places = {dot.get("fill"): dot for dot in svg.findall("{*}circle")}
    for axis in "cx", "cy":
        assert 0 < float(places[POOLED].get(axis)) < float(places[QUANTISED].get(axis))
    assert "a<b>&c" in svg.itertext()


def test_the_table_has_a_row_for_each_point():
    assert report(POINTS).splitlines()[-1] == "|  | mean | 1,024 | 900.0 | 4.0000 |"
