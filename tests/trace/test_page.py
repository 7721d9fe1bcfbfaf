"""The page of two traces gives the answer, and then a grid of steps against layers."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from identity.audit.comparison.groups import group
from identity.cli.views import page
from identity.records import replace
from identity.trace.divergence.result import Column, Divergence, Outcome
from identity.trace.model import Key, Kind
from tests.audit.support import recorded

SIGNS = {"equal": "=", "partly": "/", "differs": "X", "absent": "."}
INPUT, OUTPUT = Key(Kind.INPUT, "Net", "ids"), Key(Kind.OUTPUT, "Net", "")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self._tree = html, TreeBuilder()
        self.feed(html)
        self.root = self._tree.close()
        self.text = text_of(self.root.find("header")) + text_of(self.root.find("main"))

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag == "meta":
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def rows(self):
        """Each row's panels, with a sign for each step."""
        return {
            text_of(row[0]): [
                "".join(SIGNS[i.get("class")] * int(i.get("style")[4:]) for i in panel)
                for panel in having(row, "panel")
            ]
            for row in having(self.root, "row")
            if "axis" not in row.get("class")
        }

    def start(self):
        steps = {int(flag.text) for flag in having(self.root, "flag")}
        return steps, [text_of(row[0]) for row in having(self.root, "start")]

    def tooltips(self):
        return [cell.get("title") for cell in self.root.iter("i") if cell.get("title")]


def having(element, style):
    return [each for each in element.iter() if style in each.get("class", "").split()]


def text_of(element):
    return "".join(element.itertext())


def trained(*names, owner="Net"):
    return [Key(kind, owner, name) for kind in (Kind.GRADIENT, Kind.PARAMETER) for name in names]


def parted(columns, step, module=None, **rest):
    return Outcome(
        False, step, Divergence(step, module=module), "They part.", spread=columns, **rest
    )


def shown(outcome):
    return Page(page.of_traces(outcome, "train.py"))


def all_differ(keys, module=None):
    return shown(parted([Column(0, dict.fromkeys(keys, True))], 0, module))


def llama(blocks):
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down", "norm"]
    inside = [f"model.layers.{n}.{part}" for n in range(blocks) for part in parts]
    return trained(*(f"{path}.weight" for path in ["model.embed", *inside, "lm_head"]))


def test_the_answer_comes_before_the_grid():
    said = "aten.index_add in a, train.py:27", "It uses atomics.", "Sort first."
    divergence = Divergence(0, where=said[0], explanation=said[1:2], remedy=said[2])
    columns = [Column(0, {OUTPUT: True})]
    text = shown(
        Outcome(False, 0, divergence, "They part.", ["aten.put"], ["A gap."], columns)
    ).text
    order = ["train.py", "They part.", *said, "aten.put", "A gap.", "output of Net"]
    assert sorted(order, key=text.index) == order


def test_a_long_list_is_folded_but_whole():
    result = shown(parted([], 0, notes=[f"note {n}" for n in range(30)]))
    assert len(list(result.root.iter("li"))) == 30
    assert "note 29" in text_of(result.root.find(".//details"))


def test_cells_show_gradients_apart_from_parameters_and_buffers():
    note, mean = Key(Kind.NOTE, "", "loss"), Key(Kind.BUFFER, "Net", "norm.mean")
    weight, bias, *_ = keys = trained("a.weight", "a.bias")
    equal = dict.fromkeys([*keys, note, OUTPUT, INPUT], False)
    columns = [
        Column(3, equal | {mean: False}),
        Column(4, equal),
        Column(5, equal | {weight: True}),
        Column(6, equal | {weight: True, bias: True, OUTPUT: True, mean: True}),
    ]
    result = shown(parted(columns, 5, "a"))
    assert list(result.rows().items()) == [
        ("input ids of Net", ["===="]),
        ("output of Net", ["===X"]),
        ("note loss", ["===="]),
        ("a", ["==/X", "===="]),
        ("norm", ["", "=..X"]),
    ]
    assert result.start() == ({5}, ["a"])
    assert {
        "Step 5\n1 different: a.weight.grad\n1 equal: a.bias.grad",
        "Steps 4 to 5\n1 not compared: norm.mean",
    } <= set(result.tooltips())
    assert {i.get("class") for i in having(result.root, "legend")[0].iter("i")} >= set(SIGNS)


def test_a_rank_s_own_gradient_is_apart_from_the_shared_one():
    differs = dict.fromkeys(trained("a.w"), True) | {Key(Kind.LOCAL_GRADIENT, "Net", "a.w"): False}
    assert shown(parted([Column(0, differs)], 0)).rows() == {"a": ["=", "X", "X"]}


def test_layers_are_in_the_model_s_order_and_not_the_optimizer_s():
    assert list(all_differ(trained("h.10.w", "z.w", "h.2.w")).rows()) == ["h.2", "h.10", "z"]
    initial = [Key(Kind.INITIAL, "Net", name) for name in ("z.w", "a.w")]
    assert list(all_differ([*trained("a.w", "z.w"), *initial]).rows()) == ["z", "a"]


@pytest.mark.parametrize(
    ("module", "rows", "marked"),
    [
        (None, ["s.0", "s.2"], []),
        ("s.2", ["s.0", "s.2"], ["s.2"]),
        ("s.1", ["s.0", "s.1", "s.2"], ["s.1"]),
        ("s", ["s", "s.0", "s.2"], ["s"]),
        ("", ["Net", "s.0", "s.2"], ["Net"]),
    ],
)
def test_the_start_is_marked_even_if_its_module_has_no_parameters(module, rows, marked):
    result = all_differ(trained("s.0.w", "s.2.w"), module)
    assert (list(result.rows()), result.start()) == (rows, ({0}, marked))


def test_a_model_without_any_parameters_has_its_mark():
    assert all_differ([OUTPUT], "pool").start() == ({0}, ["pool"])


def test_of_two_models_with_the_module_the_one_that_differs_is_marked():
    differs = dict.fromkeys(trained("a.w", owner="G"), False)
    differs |= dict.fromkeys(trained("a.w", owner="D"), True)
    assert shown(parted([Column(0, differs)], 0, "a")).start() == ({0}, ["D: a"])


def test_a_start_outside_the_kept_steps_has_a_column():
    result = shown(parted([Column(n, {OUTPUT: n == 21}) for n in (20, 21)], 2))
    assert (result.rows(), result.start()) == ({"output of Net": [".=X"]}, ({2}, []))
    assert "leaves out 17 steps" in result.text


@pytest.mark.parametrize("blocks", [80, 400])
def test_a_large_model_is_grouped_but_open_where_it_starts(blocks):
    keys, module = llama(blocks), "model.layers.37.mlp.up"
    columns = [Column(n, dict.fromkeys(keys, n >= 8)) for n in range(49)]
    result = shown(parted(columns, 8, module))
    rows = result.rows()
    assert 80 <= len(rows) <= 110
    assert {"model.embed", "model.layers.37.self_attn.*", "lm_head"} <= set(rows)
    assert all(panels == ["=" * 8 + "X" * 41] * 2 for panels in rows.values())
    assert result.start() == ({8}, [module])
    counts = [tip.split("\n")[1].split()[0] for tip in result.tooltips() if "different" in tip]
    assert sum(map(int, counts)) == len(keys)
    assert len(result.html) < 200_000


def test_without_a_module_the_last_layer_that_differs_is_open():
    differs = {key: key.name.startswith("model.layers.5.mlp.") for key in llama(80)}
    assert shown(parted([Column(0, differs)], 0)).rows()["model.layers.5.mlp.up"] == ["X", "X"]


def test_many_notes_share_rows_and_none_that_differs_is_lost():
    differs = {Key(Kind.NOTE, "", f"h.{n}"): n == 499 for n in range(500)}
    rows = shown(parted([Column(0, differs)], 0)).rows()
    assert list(rows.values()) == [["="]] * 11 + [["/"]]


def test_equal_runs_have_no_mark():
    columns = [Column(n, {OUTPUT: False}) for n in range(3)]
    result = shown(Outcome(True, 3, None, "All 3 steps agree.", spread=columns))
    assert (result.rows(), result.start()) == ({"output of Net": ["==="]}, (set(), []))
    assert having(result.root, "good")


def test_traces_that_cannot_be_compared_have_no_grid():
    result = shown(Outcome(False, 0, None, "The traces have no result in common."))
    assert "no result in common" in result.text
    assert not having(result.root, "spread")


def test_a_comparison_gives_its_own_notes_and_the_summary_once():
    outcome = parted([Column(0, {OUTPUT: True})], 0, notes=["A gap."])
    notes = "A gap.", "There is no trace of c.json."
    reports = dict.fromkeys(["a.json", "b.json"], recorded("machine"))
    comparison = replace(group(reports), verdict="They part.\nThe reports agree.", notes=notes)
    assert not having(Page(page.of_comparison(comparison, reports)).root, "spread")
    result = Page(page.of_comparison(comparison, reports, outcome))
    assert [result.text.count(s) for s in ("They part.", "The reports agree.", *notes)] == [1] * 4
    assert result.rows() == {"output of Net": ["X"]}


def test_users_text_stays_text():
    odd = '"><script>alert(1)</script>{{ 7 }}\u202e\udcff'
    keys = [*trained(f"{odd}.{odd}", owner=odd), Key(Kind.NOTE, "", odd)]
    divergence = Divergence(
        0, module=odd, tensors=(odd,), where=odd, explanation=(odd,), remedy=odd
    )
    outcome = Outcome(
        False, 0, divergence, odd, [odd], [odd], [Column(0, dict.fromkeys(keys, True))]
    )
    result = Page(page.of_traces(outcome, odd))
    spelled = odd[:-2] + "\\u202e\\udcff"
    assert list(result.rows()) == [f"note {spelled}", spelled]
    assert all(spelled in tooltip for tooltip in result.tooltips())
    assert not any(
        s in result.html for s in ("<script", "\u202e", "\udcff", "url(", "src=", "href=")
    )
