"""What a node has outside its leaves comes back right, or is refused, through every entry point."""

import dataclasses
import functools
import itertools
import logging
import pickle
import threading

import attrs
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.training.train_state import TrainState

import treekit as tk
from tests.promise.cases import having, values
from treekit._core.bytecode import setup_of

pytestmark = pytest.mark.standard_promotion
C = tk.checkpoint


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(tree, like, name="saved.safetensors", skip=(), **options):
    C.save(name, tree, overwrite=True, skip=skip)
    return C.load(name, like, **options)


@dataclasses.dataclass
class Sampler:
    temperature: object

    def __post_init__(self):
        self.scale = 1 / self.temperature
        self.step = 0
        self._kv_cache = np.zeros(3, np.float32)


@dataclasses.dataclass
class RegisteredSampler(Sampler):
    pass


jax.tree_util.register_dataclass(RegisteredSampler, ["temperature"], [])


@attrs.define(slots=False)
class AttrsSampler:
    temperature: object
    __attrs_post_init__ = Sampler.__post_init__


@jax.tree_util.register_pytree_node_class
class KeylessSampler:
    def __init__(self, temperature):
        self.temperature = temperature
        Sampler.__post_init__(self)

    def tree_flatten(self):
        return (self.temperature,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


every_class = pytest.mark.parametrize(
    "cls", [Sampler, RegisteredSampler, AttrsSampler, KeylessSampler]
)
TWO, FOUR = np.float32([2]), np.float32([4])
REBUILDS = {
    "replace": lambda like: tk.replace(like, {"temperature": FOUR}),
    "update": lambda like: tk.update(like, "temperature", lambda x: 2 * x),
    "from_flat": lambda like: tk.from_flat({"temperature": FOUR}, like),
    "from_builtins": lambda like: tk.from_builtins({"temperature": FOUR}, like),
    "decode": lambda like: tk.Codec(like).decode({"temperature": FOUR}),
    "unravel": lambda like: tk.ravel(like)[1].unravel(FOUR),
    "pickled layout": lambda like: pickle.loads(pickle.dumps(tk.Layout(like))).unravel(FOUR),
    "load": lambda like: C.load({"temperature": FOUR}, like),
}


@every_class
def test_a_derived_attribute_follows_its_field_and_state_is_carried_over(cls):
    for name, rebuild in REBUILDS.items():
        like = having(cls(TWO), step=500, _kv_cache=values(1))
        back = rebuild(like)
        assert (back.scale, back.step, back._kv_cache[0]) == (0.25, 500, 1), name
        assert like.scale == 0.5


@every_class
def test_a_derived_attribute_follows_through_files_codecs_stacks_and_traces(cls):
    assert saved(cls(FOUR), cls(TWO)).scale == 0.25
    codec = tk.Codec(cls(TWO))
    assert codec.decode(codec.encode(cls(FOUR))).scale == 0.25
    stacked = tk.stack([cls(TWO), cls(FOUR)])
    assert stacked.scale.tolist() == [[0.5], [0.25]]
    assert tk.unstack(stacked)[1].scale == 0.25
    layout = tk.Layout(cls(jnp.array([2.0])))
    assert jax.grad(lambda vector: layout(vector).scale.sum())(jnp.array([2.0])) == -0.25


@every_class
@pytest.mark.parametrize(("name", "value"), [("step", 500), ("_kv_cache", values(1)), ("new", 1)])
def test_state_that_would_be_left_behind_is_refused(cls, name, value):
    fresh, tree = {"a": cls(TWO)}, {"a": having(cls(TWO), **{name: value})}
    codec, layout = tk.Codec(fresh), tk.Layout(fresh)
    for _ in range(40):  # past the unrolling of their loops
        codec.encode(fresh), layout.ravel(fresh)
    for call in (
        tk.to_flat,
        tk.to_builtins,
        functools.partial(C.save, "refused.npz"),
        codec.encode,
        layout.ravel,
        lambda tree: tk.stack([fresh, tree]),
    ):
        with pytest.raises(tk.TreeError) as caught:
            call(tree)
        assert caught.value.path == ("a", name)
    assert saved(tree, fresh, skip=f"**.{name}")["a"].step == 0


@every_class
def test_a_used_like_gets_what_the_saved_tree_had(cls):
    used = having(cls(TWO), step=7, _kv_cache=values(1))
    back = saved(cls(FOUR), used)
    assert (back.step, back._kv_cache.any()) == (0, False)
    assert saved(cls(FOUR), used, keep="step").step == 7
    assert saved(cls(FOUR), used, skip="_kv_cache")._kv_cache[0] == 1


def test_a_like_of_shapes_gives_derived_attributes_too():
    like = tk.update(Sampler(TWO), "temperature", lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype))
    assert saved(Sampler(FOUR), like).scale == 0.25


def test_a_counter_that_equals_a_static_field_is_still_state():
    @dataclasses.dataclass
    class Counted:
        w: object
        size: int = 1

        def __post_init__(self):
            self._calls = 0

    jax.tree_util.register_dataclass(Counted, ["w"], ["size"])
    with pytest.raises(tk.TreeError, match=r"^1\._calls"):
        tk.to_builtins([Counted(1.0), having(Counted(2.0), _calls=1)])


def test_a_constructor_with_effects_is_not_run_again(tmp_path):
    @dataclasses.dataclass
    class Logged:
        w: object

        def __post_init__(self):
            self.size = 3
            self.start_log()

        def start_log(self):
            (tmp_path / "log").write_text("")

    tree = Logged(values(1))
    (tmp_path / "log").write_text("a day's work")
    assert tk.replace(tree, {"w": values(2)}).size == saved(tree, tree).size == 3
    assert (tmp_path / "log").read_text() == "a day's work"


def test_a_constructor_that_works_in_place_leaves_the_tree_alone():
    @dataclasses.dataclass
    class Image:
        pixels: object

        def __post_init__(self):
            self.pixels /= 255
            self.brightest = self.pixels.max()

    image = Image(np.float32([255]))
    assert tk.to_flat(image)["pixels"] == tk.replace(image, {}).brightest == 1
    with pytest.raises(tk.TreeError, match=r"^brightest: .* may follow from pixels"):
        tk.replace(image, {"pixels": TWO})


def test_an_attribute_from_an_argument_that_is_no_field_is_checked_by_load():
    @dataclasses.dataclass
    class Table:
        w: object
        size: dataclasses.InitVar[int]

        def __post_init__(self, size):
            self.rows = np.arange(size)

    assert saved(Table(FOUR, 3), Table(TWO, 3)).w == 4
    with pytest.raises(tk.TreeError, match=r"^rows: .* other values"):
        saved(Table(FOUR, 3), Table(TWO, 2))


def test_locks_and_loggers_are_no_state_and_a_used_generator_is():
    @dataclasses.dataclass
    class Worker:
        w: object

        def __post_init__(self):
            self.lock, self.log = threading.Lock(), logging.getLogger("worker")

    @dataclasses.dataclass
    class Noisy:
        w: object

        def __post_init__(self):
            self.rng = np.random.default_rng(0)

    like = Worker(TWO)
    assert saved(Worker(FOUR), like).lock is like.lock
    noisy = Noisy(FOUR)
    assert saved(noisy, Noisy(TWO)).w == 4
    noisy.rng.normal()
    with pytest.raises(tk.TreeError, match=r"^rng: "):
        saved(noisy, noisy)


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_cache_is_made_anew_or_refused_and_never_stale(is_registered):
    @dataclasses.dataclass
    class Lazy:
        w: object

        def __post_init__(self):
            self._inverse, self._cache = None, {}

        @property
        def inverse(self):
            if self._inverse is None:
                self._inverse = 1 / self.w
            return self._inverse

        def power(self, n):
            return self._cache.setdefault(n, self.w**n)

    if is_registered:
        jax.tree_util.register_dataclass(Lazy, ["w"], [])
    tree = Lazy(TWO)
    assert tree.inverse == 0.5
    assert tk.from_flat(tk.to_flat(tree) | {"w": FOUR}, tree).inverse == 0.25
    assert not (is_registered and tk.check(tree))
    assert tree.power(2) == 4
    with pytest.raises(tk.TreeError, match=r"^_cache: "):
        tk.replace(tree, {"w": FOUR})
    assert saved(Lazy(FOUR), tree).power(2) == 16


@struct.dataclass
class Layer:
    w: object
    table: object = struct.field(pytree_node=False)


def closure(array):
    return lambda x: x * array


WORDS = {f"word {n}": [n] for n in range(30_000)}
HIDING_PLACES = {
    "static field": lambda w, array: Layer(w, array),
    "static closure": lambda w, array: Layer(w, closure(jnp.asarray(array))),
    "static key": lambda w, array: Layer(w, (jax.random.key(int(array[0])),)),
    "beside many words": lambda w, array: Layer(w, (WORDS, [[array]])),
    "closure": lambda w, array: {"w": w, "table": closure(array)},
    "partial": lambda w, array: {"w": w, "table": functools.partial(np.add, array)},
    "partial beside many words": lambda w, array: {
        "w": w,
        "table": functools.partial(print, WORDS, [[[array]]]),
    },
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_hidden_array_must_be_the_same_in_like(place):
    make = HIDING_PLACES[place]
    assert tk.get(saved(make(FOUR, values(1)), make(TWO, values(1))), "w") == 4
    other = make(TWO, values(2))
    with pytest.raises(tk.TreeError, match=r"(?s)^table: .* keep="):
        C.load("saved.safetensors", other)
    assert tk.get(C.load("saved.safetensors", other, keep="table"), "w") == 4
    assert tk.get(saved(make(FOUR, values(1)), other, skip="table"), "w") == 4


@pytest.mark.parametrize("name", ["m.npz", "m.msgpack", "orbax"])
def test_the_check_outlasts_formats_parts_and_renames(name):
    C.save("first.safetensors", {"net": Layer(FOUR, values(1)), "step": 1})
    C.convert("first.safetensors", name)
    rules = [C.Rule("net.w", "new.w")]
    for load in (
        lambda layer: C.load(name, layer, at="net"),
        lambda layer: C.load(C.open(name, at="net"), layer),
        lambda layer: C.load(name, {"new": layer, "step": 0}, rules)["new"],
    ):
        assert load(Layer(TWO, values(1))).w == 4
        with pytest.raises(tk.TreeError, match=r"table: .* other values"):
            load(Layer(TWO, values(2)))
    with pytest.raises(tk.TreeError, match=r"^table: "):
        C.load(name, Layer(TWO, None), at="net")


def test_an_object_with_an_array_beside_many_words_is_refused():
    class Vocabulary:
        def __init__(self):
            self.words, self._cache = WORDS, [[[values(1)]]]

    for call in (tk.ravel, tk.Codec, functools.partial(C.save, "refused.npz")):
        with pytest.raises(tk.TreeError, match=r"^v: "):
            call({"v": Vocabulary(), "w": TWO})


def test_a_train_state_may_change_its_optimiser_and_the_model_behind_apply():
    def make(n):
        tx = optax.sgd(jnp.float32(n))
        return TrainState.create(apply_fn=closure(values(n)), params={"w": values(n)}, tx=tx)

    assert saved(make(1), make(2)).params["w"][0] == 1


def test_an_export_has_a_static_array_beside_the_leaves_and_like_must_have_the_same():
    tree = {"a": Layer(FOUR, values(1))}
    flat, nested = tk.to_flat(tree), tk.to_builtins(tree, records="namedtuple")
    assert list(flat) == ["a.w", "a.table"]
    assert nested["a"]._fields == ("w", "table")
    for restore, data in ((tk.from_flat, flat), (tk.from_builtins, nested), (C.load, flat)):
        assert restore(data, {"a": Layer(TWO, jnp.asarray(values(1)))})["a"].w == 4
        with pytest.raises(tk.TreeError, match=r"^a\.table: .* other values"):
            restore(data, {"a": Layer(TWO, values(2))})
    assert tk.from_flat({"a.w": TWO}, tree)["a"].w == 2


def test_a_counter_that_chex_flattens_is_not_reset_by_post_init():
    @chex.dataclass
    class Counted:
        w: object

        def __post_init__(self):
            self.step = 0

    assert saved(having(Counted(w=1.0), step=500), Counted(w=2.0)).step == 500


def test_a_counter_is_not_lost_where_its_class_cannot_be_asked():
    class Bag(dict):
        def __init__(self, step):
            super().__init__(w=TWO)
            self.step = step

    @struct.dataclass
    class State:
        w: object
        step: int = struct.field(pytree_node=False)

    for call in (tk.to_flat, functools.partial(C.save, "refused.npz")):
        with pytest.raises(tk.TreeError, match=r"^step: "):
            call(Bag(500))
    assert saved(State(FOUR, 500), State(TWO, 500)).w == 4
    with pytest.raises(tk.TreeError, match=r"^step: .* had 500"):
        saved(State(FOUR, 500), State(TWO, 0))


def test_a_matrix_has_blocks_though_nothing_can_be_derived_from_them():
    layout = tk.Layout(Sampler(TWO))
    assert layout.blocks(np.eye(1)).temperature.temperature.shape == (1, 1)
    assert layout.full({"temperature": 3.0}).tolist() == [3]


def test_a_constructor_that_checks_values_is_no_obstacle_to_attributes_that_ignore_them():
    @dataclasses.dataclass
    class Counted:
        w: object

        def __post_init__(self):
            if np.any(self.w < 0):
                raise ValueError("negative")
            self.step = 0
            self.history = []

    tree = Counted(jnp.ones(2))
    flat, layout = tk.ravel(tree)
    assert jax.jit(lambda flat: layout(flat).w.sum() + layout(flat).step)(flat) == 2
    back = tk.replace(tree, {"w": -TWO})
    assert back.history == []
    assert back.history is not tree.history
    assert tk.replace(having(tree, step=5), {"w": -TWO}).step == 5


class Printing:
    """Its constructor prints, so isn't run again."""

    def __post_init__(self):
        print(self.w.shape)
        self.history = []
        self.best = np.float32("inf")
        self.made = None
        self.build()


DERIVATIONS = {
    "number": lambda rate: 2 * rate,
    "string": str,
    "optimiser": optax.sgd,
    "closure": closure,
    "jitted": lambda rate: jax.jit(closure(rate)),
}


@pytest.mark.parametrize("derive", DERIVATIONS.values(), ids=DERIVATIONS)
def test_what_a_helper_of_a_constructor_with_effects_derives_is_never_stale(derive):
    @dataclasses.dataclass
    class Trainer(Printing):
        w: object
        rate: float

        def build(self):
            self.made = derive(self.rate)

    assert saved(Trainer(FOUR, 0.5), Trainer(TWO, 0.5)).w == 4
    with pytest.raises(tk.TreeError, match=r"^made: "):
        saved(Trainer(FOUR, 0.5), Trainer(TWO, 0.25))
    with pytest.raises(tk.TreeError, match=r"^made: "):
        tk.replace(Trainer(TWO, 0.5), {"rate": 0.25})


@pytest.mark.parametrize("state", [{"history": [0.5]}, {"best": np.float32(0.5)}])
def test_a_constructor_with_effects_neither_hides_state_nor_freezes_the_fields(state):
    @dataclasses.dataclass
    class Trainer(Printing):
        w: object

        def build(self):
            pass

    tree = having(Trainer(FOUR), **state)
    assert tk.replace(tree, {"w": TWO}).w == 2
    with pytest.raises(tk.TreeError, match=f"^{next(iter(state))}: "):
        saved(tree, Trainer(TWO))


def test_only_an_attribute_that_always_starts_the_same_is_independent_of_the_fields():
    class Every:
        def __post_init__(self):
            assert self.w
            self.step = 0
            self.cache = np.zeros(3)
            self.first, self.second = 0, self.w
            local = self.w
            self.local = local
            self.either = 1 if self.w else 2
            self.twice = 0
            self.twice += local
            if self.w:
                self.one = 1
                self.sometimes = 1

    assert setup_of(Every).independent == {"step", "cache"}


@pytest.mark.skipif(jax.tree.structure(nnx.Dropout(0.0)).num_nodes == 1, reason="no pytree yet")
def test_a_static_number_that_a_method_counts_up_is_not_lost():
    class Meter(nnx.Module):
        def __init__(self, rate):
            self.w, self.rate, self.tokens_seen = nnx.Param(TWO), rate, 0

        def __call__(self, batch):
            self.tokens_seen += len(batch)

    meter = Meter(0.1)
    assert saved(meter, Meter(0.2)).rate == 0.2
    meter("abc")
    with pytest.raises(tk.TreeError, match=r"^tokens_seen: .* had 3"):
        saved(meter, Meter(0.1))


def test_what_a_hand_written_init_derives_is_never_stale():
    @dataclasses.dataclass
    class Scaled:
        w: object
        temperature: float

        def __init__(self, temperature, size):
            self.w, self.temperature = np.ones(size), temperature
            self.scale = 1 / temperature

    assert tk.replace(Scaled(2.0, 1), {"w": TWO}).scale == 0.5
    with pytest.raises(tk.TreeError, match=r"^scale: .* may follow from temperature"):
        tk.replace(Scaled(2.0, 1), {"temperature": 4.0})


def test_state_is_not_reset_under_a_trace():
    @dataclasses.dataclass
    class Averaged:
        w: object

        def __post_init__(self):
            self.average, self.step = self.w, 0

    def rebuild(w, step):
        tree = having(Averaged(w), average=FOUR, step=step)
        tree = tk.replace(tree, {"w": 3 * w})
        return tree.average, tree.step, tk.replace(Averaged(w), {"w": 3 * w}).average

    assert jax.jit(rebuild)(TWO, 500) == (4, 500, 6)


def test_a_rebuild_draws_no_random_number_and_no_serial_number():
    serials = itertools.count()

    @dataclasses.dataclass
    class Drawn:
        w: object

        def __post_init__(self):
            self.noise = np.random.normal()

    @dataclasses.dataclass
    class Numbered:
        w: object

        def __post_init__(self):
            self.serial = next(serials)

    @dataclasses.dataclass
    class Tallied:
        w: object
        made = 0

        def __post_init__(self):
            self.size = 1
            type(self).made += 1

    tree = [Drawn(TWO), Numbered(TWO), Tallied(TWO)]
    before = pickle.dumps(np.random.get_state())
    assert tk.update(tree, "*.w", lambda w: 2 * w)[0].noise == tree[0].noise
    assert (next(serials), Tallied.made) == (1, 1)
    assert pickle.dumps(np.random.get_state()) == before
