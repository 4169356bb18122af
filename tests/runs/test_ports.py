"""`diff_runs` against PyTorch."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.runs.originals import original, torch
from tests.runs.planted import PORT_FAULTS, line_of, plant
from tests.support import EXAMPLES

pytestmark = [pytest.mark.standard_promotion, pytest.mark.slow]


@functools.cache
def reference(name, spread):
    model, _, inputs = original(name, spread)
    return tk.record(model, *inputs)


def compare(name, old="", new="", spread=0.1):
    _, weights, inputs = original(name, spread)
    port = getattr(plant("ports.py", old, new), name)
    return tk.diff_runs(reference(name, spread), tk.record(port, weights, *inputs))


@pytest.mark.parametrize("spread", [0, 0.1, 0.3])
@pytest.mark.parametrize("name", sorted({fault[0] for fault in PORT_FAULTS}))
def test_a_right_port_is_not_blamed(name, spread):
    found = compare(name, spread=spread)
    assert not found
    assert str(found).startswith("No difference above 1e-5")
    assert found.lines == ()


@pytest.mark.parametrize("fault", PORT_FAULTS, ids=lambda fault: f"{fault[0]}: {fault[2]}")
def test_a_planted_fault_is_named(fault):
    found = compare(*fault)
    assert found
    assert line_of("ports.py", fault[1]) in found.lines
    assert len(found.lines) <= 5


def test_a_fault_that_a_residual_hides():
    found = compare(*PORT_FAULTS[0], spread=0)
    assert line_of("ports.py", PORT_FAULTS[0][1]) in found.lines


def test_wrong_weights_are_named_with_their_layer():
    _, weights, inputs = original("llama")
    name = "model.layers.1.self_attn.o_proj.weight"
    port = tk.record(plant("ports.py").llama, weights | {name: weights[name].T}, *inputs)
    found = tk.diff_runs(port, reference("llama", 0.1))  # PyTorch is the reference in either place
    assert (found.module, found.iteration) == ("model.layers.1.self_attn.o_proj", 1)
    assert found.lines[0] == line_of("ports.py", "o_proj")
    assert ("weights", name) in found.parameters
    assert not found.outputs_agree


def test_recording_changes_nothing():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(3))
    x = torch.tensor([[-1.0, 2, 3], [4, 5, 7], [1, 1, 1]])
    recorded = tk.record(lambda x: {"y": model(x)}, x)
    assert x[0, 0] == -1
    assert model[1].running_mean.tolist() == [0, 0, 0]
    assert model[1].num_batches_tracked == 0
    assert torch.backends.mha.get_fastpath_enabled()
    port = tk.record(lambda x: jax.nn.standardize(jnp.maximum(x, 0), 0), x.numpy())
    assert not tk.diff_runs(recorded, port)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_the_forms_of_gelu_are_told_apart_near_zero(form):
    x = np.linspace(-0.1, 0.1, 50, dtype=np.float32)
    recorded = tk.record(torch.nn.GELU(form), x)
    assert not tk.diff_runs(recorded, tk.record(jax.nn.gelu, x, form == "tanh"))
    assert "GELU" in str(tk.diff_runs(recorded, tk.record(jax.nn.gelu, x, form != "tanh")))


def test_a_port_may_be_given_the_same_tensor():
    layer, x = torch.nn.Linear(3, 2, bias=False), torch.ones(3)
    port = tk.record(jnp.matmul, layer.weight.detach().numpy(), x)
    assert not tk.diff_runs(tk.record(layer, x), port)
    with pytest.raises(tk.TreeError, match="PyTorch needs tensors"):
        tk.record(lambda x: layer(x), x.numpy())


def test_a_module_that_is_no_child_takes_its_callers_name():
    class Caller(torch.nn.Module):
        def forward(self, x):
            return torch.nn.Tanh()(x)

    x = np.float32([1, 2, 3])
    assert (
        tk.diff_runs(tk.record(torch.nn.Sequential(Caller()), x), tk.record(jnp.sin, x)).module
        == "0"
    )


def test_refusals():
    x = np.ones(3, np.float32)
    with pytest.raises(tk.TreeError, match=r"dropout.*\n.*eval"):
        tk.record(torch.nn.Dropout(), x)
    relu = tk.record(torch.nn.ReLU(), x)
    with pytest.raises(tk.TreeError, match="both runs are PyTorch's"):
        tk.diff_runs(relu, relu)


def test_the_example():
    wrong, mended = runpy.run_path(EXAMPLES / "find_departure.py")["main"]()
    assert "jax.nn.gelu(hidden" in str(wrong).splitlines()[1]
    assert (wrong.module, wrong.operation) == ("transformer.h.0.mlp.act", "add")
    assert wrong.error == pytest.approx(2.1e-4, 0.05)  # as docs/name-the-line.md shows
    assert not mended
