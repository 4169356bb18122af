"""Classes that no one registered come back whole."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping

import attrs
import jax
import numpy as np
import pytest

import treekit as tk


def test_init_does_not_run_twice():
    @dataclasses.dataclass
    class Image:
        pixels: float
        offset: dataclasses.InitVar[float]
        unset: int = dataclasses.field(init=False)

        def __post_init__(self, offset):
            self.pixels = self.pixels / 255 + offset
            self.unit = "fraction"

        @functools.cached_property
        def double(self):
            return 2 * self.pixels

    image = Image(255.0, 1.0)
    assert image.double == 4
    assert vars(tk.from_builtins(tk.to_builtins(image), image)) == {"pixels": 2, "unit": "fraction"}
    assert tk.replace(image, {"pixels": 5.0}).double == 10


def test_attrs_converters_private_names_and_cached_hashes():
    @attrs.frozen(cache_hash=True)
    class Box:
        _size: int = attrs.field(converter=lambda size: size + 1)

    hash(box := Box(1))
    assert {tk.replace(box, {"_size": 5})} == {Box(4)}


def test_constructors_see_real_values_only():
    @dataclasses.dataclass
    class Checked:
        x: object

        def __post_init__(self):
            assert self.x.ndim >= 1

    jax.tree_util.register_dataclass(Checked, ["x"], [])
    tree = Checked(np.ones(2))
    codec, (flat, layout) = tk.Codec(tree), tk.ravel(tree)
    assert codec.spec["x"].shape == (2,)
    for back in (codec.decode(codec.encode(tree)), layout(flat), tk.from_flat({"x": flat}, tree)):
        assert back.x.tolist() == [1, 1]


class SelfDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MirrorDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Named(Mapping):
    def __init__(self, name, **items):
        self.name, self._items = name, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Ordered(collections.OrderedDict):
    pass


class Defaulted(collections.defaultdict):
    pass


@pytest.mark.parametrize(
    ("mapping", "attributes"),
    [
        (SelfDict(b=1, a=2), {"a": 5}),
        (MirrorDict(b=1, a=2), {"a": 5}),
        (Named("n", b=1, a=2), {"name": "n"}),
        (Ordered(b=1, a=2), {}),
        (Defaulted(list, b=1, a=2), {"default_factory": list}),
        (collections.Counter(b=1, a=2), {}),
        (collections.UserDict(b=1, a=2), {}),
        (collections.ChainMap({"b": 1, "a": 2}), {}),
        (types.MappingProxyType({"b": 1, "a": 2}), {}),
        ({"b": 1, "a": 2}, {}),
    ],
)
def test_mappings_keep_their_class_order_and_attributes(mapping, attributes):
    changed = tk.replace(mapping, {"a": 5})
    assert type(changed) is type(mapping)
    assert list(changed.items()) == [("b", 1), ("a", 5)]
    assert {name: getattr(changed, name) for name in attributes} == attributes
    assert mapping["a"] == 2


def test_sequence_subclasses():
    class Point(tuple):
        def __new__(cls, x, y):
            return super().__new__(cls, (x, y))

    class Tagged(list):
        __slots__ = ("tag",)

    tagged = Tagged([Point(1, 2)])
    tagged.tag = "t"
    changed = tk.replace(tagged, {"0.1": 5})
    assert (type(changed), type(changed[0]), changed.tag) == (Tagged, Point, "t")
    assert changed == [(1, 5)]


def test_a_registered_post_init_does_not_scale_twice():
    @dataclasses.dataclass(frozen=True)
    class Image:
        pixels: object

        def __post_init__(self):
            object.__setattr__(self, "pixels", self.pixels / 255)

    jax.tree_util.register_dataclass(Image, ["pixels"], [])
    image = Image(np.float32([255]))
    codec, (flat, layout) = tk.Codec(image), tk.ravel(image)
    assert codec.decode(codec.encode(image)).pixels == layout(flat).pixels == 1
