import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treekit._core.numbered import fold_names, natural_key, reading_order


def labels(names, **options):
    return [fold.label for fold in fold_names(names, **options)]


def spell_out(label):
    """The names that a reader would take a label to mean."""

    def choices(segment):
        items = []
        for item in segment.strip("{}").split(", "):
            if " … " not in item:
                items.append(item)
                continue
            stem, low, high = re.fullmatch(r"(\D*)(\d+) … \D*(\d+)", item).groups()
            items += [f"{stem}{n}" for n in range(int(low), int(high) + 1)]
        return items

    return {".".join(path) for path in itertools.product(*map(choices, label.split(".")))}


def test_numbers_sort_as_numbers():
    names = ["layer_10", "layer_2", "a", "layer_2b", "9" * 5000]
    assert sorted(names, key=natural_key) == ["9" * 5000, "a", "layer_2", "layer_2b", "layer_10"]


def test_only_numbered_siblings_change_places():
    names = ["stem", "conv1", "relu1", "conv2", "h.10.w", "h.2.b", "h.2.a", "h.2", "h.2"]
    ordered = [names[index] for index in reading_order(names)]
    assert ordered == ["stem", "conv1", "relu1", "conv2", "h.2.b", "h.2.a", "h.2", "h.2", "h.10.w"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (sorted(f"layers.{n}" for n in range(30)), ["layers.0 … 29"]),
        ([f"Dense_{n}.w" for n in range(12)], ["{Dense_0 … Dense_11}.w"]),
        ([f"h.{n}.w" for n in (0, 1, 2, 5, 7, 8, 9)], ["h.{0 … 2, 5, 7 … 9}.w"]),
        ([f"h.{n}" for n in range(0, 48, 2)], ["h.{0, 2 … 46}"]),
        ([f"h.{n}.e.{e}.w" for n in range(4) for e in range(8)], ["h.{0 … 3}.e.{0 … 7}.w"]),
        ([f"b{n}/c{m}" for n in range(12) for m in (1, 2)], ["b0/c1 … b11/c1", "b0/c2 … b11/c2"]),
        ([f"v2_layer{n}" for n in range(12)], ["v2_layer0 … v2_layer11"]),
        (["b", "a", ""], ["b", "a", ""]),
        (["a.1", "a.01", "a.001"], ["a.{001, 01, 1}"]),
        ([], []),
    ],
)
def test_labels(names, expected):
    assert labels(names) == expected


segments = st.sampled_from(["0", "1", "2", "3", "l0", "l1", "l2", "w", "b"])


@settings(max_examples=200)
@given(st.sets(st.lists(segments, min_size=1, max_size=2).map(".".join)), st.booleans())
def test_a_label_stands_for_exactly_its_names(names, only_numbers):
    names = sorted(names)
    folds = fold_names(names, only_numbers=only_numbers)
    assert sorted(index for fold in folds for index in fold.indices) == list(range(len(names)))
    for fold in folds:
        assert spell_out(fold.label) == {names[index] for index in fold.indices}
