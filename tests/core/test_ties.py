"""An object that is in a tree twice comes back as one."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import treekit as tk
from tests.promise.cases import Variable, values
from tests.trees import nnx_variable

pytestmark = pytest.mark.standard_promotion
C = tk.checkpoint


def variable(n):
    return jax.tree.map(lambda _: jnp.asarray(values(n)), nnx_variable())


def tied(n):
    shared = variable(n)
    return {"embed": {"kernel": shared}, "head": {"kernel": shared}, "w": jnp.full(1, 9.0)}


def assert_tied(tree, n):
    assert tree["head"]["kernel"] is tree["embed"]["kernel"]
    assert jax.tree.leaves(tree["head"])[0].tolist() == values(n).tolist()


def test_a_tied_variable_comes_back_as_one(tmp_path):
    data, like = tied(1), tied(2)
    C.save(path := tmp_path / "tied.safetensors", data)
    codec, layout = pickle.loads(pickle.dumps((tk.Codec(like), tk.Layout(like))))
    for back in (
        C.load(path, like),
        C.load(path, like, skip="embed"),
        tk.from_flat(tk.to_flat(data), like),
        tk.from_flat({"head.kernel": values(1), "w": 0}, like),
        tk.from_builtins(tk.to_builtins(data), like),
        tk.replace(like, {"head.kernel": values(1)}),
        tk.update(like, ["embed", "head"], lambda x: x - np.float32([1, 0, 0])),
        tk.update(like, "head", lambda x: x - np.float32([1, 0, 0])),
        tk.unstack(tk.stack([like, data]))[1],
        *(codec.decode(codec.encode(data)) for _ in range(40)),
        *(layout.unravel(layout.ravel(data)) for _ in range(40)),
    ):
        assert_tied(back, 1)
    assert_tied(C.load(path, like, keep="head"), 2)


def test_a_vector_has_a_tied_variable_once_and_its_gradient_is_the_sum():
    vector, layout = tk.ravel(tied(1))
    assert vector.tolist() == [*values(1), 9]
    assert tk.ravel(tied(1), where="head")[0].size == 3

    def loss(vector):
        embed, head, _ = jax.tree.leaves(layout.unravel(vector))
        return embed.sum() + 2 * head.sum()

    assert jax.jit(jax.grad(loss))(vector).tolist() == [3, 3, 3, 0]
    assert jax.jit(layout.ravel)(tied(2))[0] == 2
    assert layout.full({"embed": 1.0}, default=0.0).tolist() == [1, 1, 1, 0]


def test_two_values_for_one_variable_are_refused():
    like, apart = tied(1), tied(1) | {"head": {"kernel": variable(2)}}
    layout = tk.Layout(like)
    for call in (
        lambda: C.load(apart, like),
        lambda: tk.from_flat(tk.to_flat(apart), like),
        lambda: tk.Codec(like).encode(apart),
        lambda: layout.ravel(apart),
        lambda: tk.stack([like, apart]),
    ):
        with pytest.raises(tk.TreeError, match=r"^head\.kernel\.value: .* are one object"):
            call()
    with pytest.raises(Exception, match="are one object"):
        jax.block_until_ready(jax.jit(layout.ravel)(apart))


def test_a_variable_in_its_place_unties_it():
    back = tk.replace(tied(1), {tk.Path(("head", "kernel")): variable(2)})
    assert [leaf[0] for leaf in jax.tree.leaves(back)] == [1, 2, 9]


def test_an_nnx_model_keeps_its_ties_and_its_shared_layers():
    def make(seed):
        rngs = nnx.Rngs(seed)
        first, last = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        last.kernel = first.kernel
        return nnx.Sequential(first, last, first)

    model = make(0)
    if jax.tree_util.all_leaves([model]):
        pytest.skip("modules are pytrees from Flax 0.11 on")
    vector, layout = tk.ravel(model)
    assert vector.size == sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model))) == 8
    bias = {tk.Path(("layers", 2, "bias")): nnx.Param(jnp.zeros(2))}
    for back in (
        layout.unravel(vector),
        C.load(model, make(1)),
        C.load(nnx.state(model), make(1)),
        tk.replace(model, bias),
    ):
        first, last, again = back.layers
        assert first is again
        assert first.kernel is last.kernel
        assert (back(jnp.ones(2)) == model(jnp.ones(2))).all()


def test_an_example_that_is_used_twice_may_come_back_as_two():
    for example in (Variable(values(1)), {"kernel": variable(1)}):
        like = {"average": example, "params": example}
        data = tk.update(like, "params", lambda x: x + 1)
        codec = tk.Codec(like)
        for back in (C.load(data, like), codec.decode(codec.encode(data))):
            assert [leaf[0] for leaf in tk.to_flat(back).values()] == [1, 2]
    first, second = tk.update([Variable(values(1))] * 2, "*", lambda x: x + 1)
    assert first is second


def test_a_vector_is_filled_by_any_name_of_a_tied_variable():
    layout = tk.Layout(tied(1))
    for name in ("embed", "head"):
        assert layout.full({(name, "w"): 0.0}, default=1.0).tolist() == [0, 0, 0, 0]
        assert layout.full({name: 0.0}, default=1.0).tolist() == [0, 0, 0, 1]
