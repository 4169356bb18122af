"""One test for each thing that treekit assumes about Flax, Equinox and PyTorch."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, struct
from flax.core import FrozenDict

import treekit as tk
from tests.support import require
from tests.trees import Keyed, Scaled, nnx_variable
from treekit._core import libraries


class Layer(eqx.Module):
    weight: object
    size: int = eqx.field(static=True)
    bias: object = None


class Stateful(eqx.Module):
    first: eqx.nn.StateIndex
    second: eqx.nn.StateIndex

    def __init__(self):
        self.first, self.second = eqx.nn.StateIndex(jnp.ones(1)), eqx.nn.StateIndex(jnp.ones(2))


def test_an_nnx_variable_has_one_child_under_the_variable_key():
    ((path, _),) = jax.tree_util.tree_leaves_with_path(nnx_variable())
    assert path == (jax.tree_util.GetAttrKey(libraries.VARIABLE_KEY),)


def test_an_nnx_state_knows_its_variables_classes():
    kernel = nnx_variable()
    assert isinstance(kernel, nnx.Param) or libraries.is_variable_state_of(kernel, nnx.Param)
    assert not libraries.is_variable_state_of(kernel, nnx.BatchStat)


def test_a_linen_module_has_an_id_of_its_own():
    assert libraries.is_flax_id(linen.Dense(1)._id)
    assert tk.Codec(linen.Dense(1)).encode(linen.Dense(2))["features"] == 2


def test_flax_structs_are_marked():
    assert libraries.has_pytree_order(Scaled)
    assert libraries.has_pytree_order(type("Node", (struct.PyTreeNode,), {}))
    assert not libraries.has_pytree_order(dataclasses.make_dataclass("Plain", ["w"]))
    assert vars(Scaled(1, 9)) == {"x": 1, "scale": 9}


def test_the_libraries_own_classes_keep_books():
    assert all(
        map(libraries.has_library_state, [nnx.Param, nnx.State, nnx.Linear, FrozenDict, Layer])
    )
    assert not any(map(libraries.has_library_state, [Keyed, Scaled]))


@pytest.mark.parametrize(("node", "children"), [(Layer(1, 9, 2), [1, 2]), (Scaled(1, 9), [1])])
def test_structs_and_modules_flatten_in_the_order_of_their_fields(node, children):
    leaves, treedef = jax.tree.flatten(node)
    assert libraries.has_pytree_order(type(node))
    assert leaves == children
    assert libraries.static_values(treedef.node_data()[1])[-1] == 9
    static = [
        getattr(node, f.name) for f in dataclasses.fields(node) if libraries.is_static_field(f)
    ]
    assert static == [9]


def test_equinox_is_recognised():
    assert libraries.is_equinox(Layer)
    assert libraries.is_equinox(type(eqx.filter_jit(abs)))
    assert not libraries.is_equinox(type(jax.jit(abs)))


def test_equinox_state_is_in_the_order_of_its_markers():
    model, state = eqx.nn.make_with_state(Stateful)()
    markers = list(map(libraries.index_marker, (model.first, model.second)))
    assert list(libraries.state_markers(state)) == markers
    assert [leaf.size for leaf in jax.tree.leaves(state)] == [1, 2]
    assert markers == [0, 1] or list(map(libraries.marker_name, markers)) == [".first", ".second"]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "complex64", "bool"])
def test_a_tensor_goes_to_numpy_and_back(name):
    torch = require("torch")
    tensor = torch.tensor([[1.0, 0.0], [0.5, 2.0]]).to(getattr(torch, name)).T.conj()
    array = libraries.tensor_to_numpy(tensor)
    assert (array.dtype, array.tolist()) == (np.dtype(name), tensor.tolist())
    back = libraries.tensor_like(array, tensor)
    assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())


def test_tensors_without_a_numpy_form_are_recognised():
    torch = require("torch")
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    odd = [jagged, torch.ones(1).to_sparse(), torch.ones(1, device="meta")]
    assert all(map(libraries.tensor_obstacle, [*odd, torch.empty(1, dtype=torch.bits8)]))
    assert libraries.tensor_shape(jagged) == (2, -1)
    assert "state_dict" in libraries.arrays_remedy(torch.nn.Linear(1, 1))


def test_a_torch_module_gives_its_own_tensors_and_its_submodules():
    torch = require("torch")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.LazyLinear(2))
    tensors, classes = libraries.torch_contents(model)
    assert tensors["0.weight"] is model[0].weight
    assert classes == {"": torch.nn.Sequential, "0": torch.nn.Linear, "1": torch.nn.LazyLinear}
    assert libraries.tensor_shape(tensors["1.weight"]) == (-1,)
    assert libraries.tensor_obstacle(tensors["1.weight"])


def test_what_the_libraries_put_on_every_node_is_boilerplate():
    param = nnx.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))["bias"]
    index = eqx.nn.StateIndex(jnp.ones(1))
    assert all(
        libraries.is_boilerplate(param, *item) for item in next(tk.walk(param)).static.items()
    )
    assert libraries.is_boilerplate(index, "marker", index.marker)
    assert not libraries.is_boilerplate(Scaled(1, 2), "marker", 2)
    module = next(tk.walk(nnx.Dropout(0.5)))
    assert all(libraries.is_nnx_trace_state(key) for key in module.keys if key.startswith("_"))


@pytest.mark.parametrize("format", ["safetensors", "eqx"])
def test_equinox_s_tied_weights_travel_once(format, tmp_path):
    def tied(n):
        layers = Layer(n * jnp.ones(2), 1), Layer(jnp.zeros(2), 1)
        return eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    model, like = tied(1.0), tied(2.0)
    assert libraries.is_placeholder(model.pytree[1].weight)
    tk.checkpoint.save(tmp_path / "tied", model, format)
    codec = tk.Codec(like)
    for back in (
        tk.checkpoint.load(tmp_path / "tied", like),
        codec.decode(codec.encode(model)),
        jax.jit(lambda fused: fused)(tk.fuse(model)).unfuse(),
    ):
        assert [layer.weight.tolist() for layer in back()] == [[1, 1], [1, 1]]
