import functools
import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import io_callback

import treekit as tk
from tests.runs.planted import NAN_FAULTS, line_of, plant
from tests.support import EXAMPLES, JAX_VERSION
from treekit._debug.runs import replay

pytestmark = pytest.mark.standard_promotion


def source(birth):
    file, _, number = birth.line.rpartition(":")
    with open(file) as lines:
        return lines.readlines()[int(number) - 1].strip()


@pytest.mark.parametrize("name", ["transformer", "convolutional", "recurrent", "solver"])
def test_a_clean_step_has_none(name):
    assert tk.explain_nans(*getattr(plant("steps.py"), name)()) == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", NAN_FAULTS, ids=lambda fault: fault[2])
def test_a_planted_fault_is_named(fault):
    name, old, new, born, backward, iteration = fault
    if "gradient" in old:
        born = "clip_gradient(h)"  # JAX keeps no line of a custom_vjp's rule, only of its call
    first = tk.explain_nans(*getattr(plant("steps.py", old, new), name)())[0]
    expected = line_of("steps.py", born or old), backward, iteration
    assert (first.line, first.backward, first.iteration) == expected


def test_each_birth_has_its_own_outputs_and_a_masked_one_none():
    def function(x):
        logs = jnp.log(x)
        roots = jnp.sqrt(x - 1)
        masked = jnp.arcsin(x)
        both = jnp.concatenate([logs, masked, roots])
        return {
            "a": both[:3].sum(),
            "b": both[6:][::-1],
            "c": both[jnp.array([0, 7])],
            "d": both[3],
        }

    log, root = tk.explain_nans(function, jnp.array([0.0, 0.5, 2.0]))
    assert (log.operation, log.kind, log.index, log.operands) == ("log", "inf", (0,), (0.0,))
    assert [str(path) for path in log.reaches] == ["a", "c"]
    assert (source(root), root.kind, root.operands) == ("roots = jnp.sqrt(x - 1)", "nan", (-1.0,))
    assert [str(path) for path in root.reaches] == ["b", "c"]


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.max(1)[1],
        lambda x: x.min(1)[1],
        lambda x: jnp.sort(x)[1, -1],
        lambda x: jnp.cumsum(x, 1)[1],
        lambda x: (x @ jnp.ones((2, 2)))[1],
        lambda x: jnp.pad(x, 1)[2],
        lambda x: x.at[0].set(0.0),
        lambda x: jax.lax.dynamic_update_slice(x, jnp.zeros((1, 2)), (0, 0)),
        lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2), (1, 1), "VALID")[1],
        lambda x: jax.lax.map(jnp.sum, x)[1],
        lambda x: jax.lax.conv(x[:, None], jnp.ones((1, 1, 2)), (1,), "VALID")[1],
    ],
)
def test_only_the_row_that_is_used_is_followed(pick):
    def function(x):
        return pick(jnp.stack([jnp.sqrt(x), jnp.log(x)]))

    assert [birth.operation for birth in tk.explain_nans(function, jnp.array([1.0, -1]))] == ["log"]


def test_a_nan_that_is_masked_only_in_the_forward_pass():
    gradient = jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum())
    (birth,) = tk.explain_nans(gradient, jnp.array([1.0, -1.0]))
    assert (birth.operation, birth.backward) == ("sqrt", True)
    (birth,) = tk.explain_nans(jax.grad(lambda x: jnp.sqrt(x).sum()), jnp.array([1.0, -1.0]))
    assert (birth.operation, birth.backward) == ("sqrt", False)


def test_an_argument_is_named():
    def loss(params, batch):
        return (params * batch["{x}"]).sum()

    (birth,) = tk.explain_nans(loss, 2.0, batch={"{x}": np.array([1, np.nan])})
    assert (birth.operation, birth.index, str(birth.operands[0])) == ("argument", (1,), "batch.{x}")
    assert source(birth).startswith("return (params")
    assert "already in the argument batch.{x}" in str(birth)
    assert tk.explain_nans(lambda x: x, jnp.array(jnp.inf))[0].line is None


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan(reverse):
    def step(total, x):
        return total + 1 / x, total

    xs = jnp.ones(600).at[300].set(0)
    (birth,) = tk.explain_nans(lambda: jax.lax.scan(step, 0.0, xs, reverse=reverse))
    assert (birth.iteration, birth.operation, len(birth.reaches)) == (300, "div", 2)


def test_a_lane_that_has_finished_is_passed_over():
    def count_down(n):
        return jax.lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] / s[0]), (n, 1.0))

    def function(ns):
        return jnp.log(jax.vmap(count_down)(ns)[1] - 1)

    assert [birth.operation for birth in tk.explain_nans(function, jnp.array([1.0, 3]))] == ["log"]


def test_nothing_is_donated_or_changed():
    x = jnp.zeros(3)
    step = jax.jit(lambda x, power: x**-power, donate_argnums=0, static_argnums=1)
    assert tk.explain_nans(step, x, 1)
    assert tk.explain_nans(lambda: step(x, 1))
    assert tk.explain_nans(eqx.filter_jit(lambda x: 1 / x, donate="all"), x)
    assert not x.is_deleted()

    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    for function in (norm, norm.__call__, nnx.jit(lambda norm, x: norm(x).shape[0])):
        arguments = [norm][: function not in (norm, norm.__call__)]
        (birth,) = tk.explain_nans(function, *arguments, jnp.full((2, 2), 1e30))
        assert any("var" in path for path in birth.reaches)
    assert tk.explain_nans(functools.partial(nnx.BatchNorm.__call__, norm), jnp.full((2, 2), 1e30))
    assert tk.get(nnx.state(norm), "mean.value").tolist() == [0, 0]


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
@pytest.mark.parametrize("call", [tk.explain_nans, tk.record])
def test_a_model_that_the_function_closes_over_survives(call, transform):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    before, step = str(nnx.state(model)), transform(lambda model, x: model(x))
    with pytest.raises(tk.TreeError, match="NNX objects as arguments"):
        call(lambda x: step(model, x), jnp.ones(2))
    assert str(nnx.state(model)) == before
    assert step(model, jnp.ones(2)).shape == (2,)


def test_a_trainer_keeps_its_state():
    class Trainer:
        def __init__(self):
            self.state, self.log = {"w": jnp.ones(2)}, {"losses": []}

        def step(self, x):
            self.state = {"w": self.state["w"] / x}
            self.log["losses"].append(x.sum())

    trainer = Trainer()
    with pytest.raises(tk.TreeError, match="stores an array in an object"):
        tk.explain_nans(trainer.step, jnp.zeros(2))
    assert trainer.state["w"].tolist() == [1, 1]
    assert trainer.log == {"losses": []}


@pytest.mark.cpu
def test_what_cant_be_replayed_is_refused(monkeypatch):
    with pytest.raises(tk.TreeError, match=r"can't be traced at .*test_nans.py:\d+"):
        tk.explain_nans(lambda x: float(x), jnp.array(1.0))
    with pytest.raises(tk.TreeError, match="can't be traced"):
        tk.explain_nans(lambda x: x[x > 0], jnp.ones(2))
    with pytest.raises(tk.TreeError, match="io_callback"):
        tk.explain_nans(lambda x: io_callback(print, None, x), jnp.array(1.0))
    with pytest.raises(tk.TreeError, match="can't be replayed"):
        tk.explain_nans(jax.pmap(lambda x: jnp.log(x)), jnp.zeros((2, 2)))
    with pytest.raises(tk.TreeError, match="the function is 3"):
        tk.explain_nans(3)
    deleted = jnp.ones(2) + 1
    deleted.delete()
    with pytest.raises(tk.TreeError, match="x: this array was deleted"):
        tk.explain_nans(lambda x: x, deleted)
    monkeypatch.setattr(replay, "memory_limit", lambda: 10**5)
    with pytest.raises(tk.TreeError, match="a third of the memory"):
        tk.explain_nans(lambda x: jnp.log(x), jnp.zeros(10**5))


@pytest.mark.slow
@pytest.mark.skipif(JAX_VERSION < (0, 8), reason="the example is written for today's Flax")
def test_the_example():
    (birth,) = runpy.run_path(EXAMPLES / "find_nan.py")["main"]()
    assert "jnp.linalg.norm(q" in source(birth)
    assert (birth.backward, birth.iteration) == (True, 2)
    assert "model.blocks.qkv.kernel.value" in map(str, birth.reaches)
