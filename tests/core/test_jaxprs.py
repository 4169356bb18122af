import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treekit._core import jaxprs

X = np.arange(3, dtype=np.float32)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (5 * cotangent,))


def last_equation(function, *arguments):
    return jaxprs.trace(function, *arguments)[0].equations[-1]


def run(body, *arguments):
    values = dict(body.constants) | dict(zip(body.inputs, arguments))

    def read(atoms):
        return [atom.val if jaxprs.is_literal(atom) else values[atom] for atom in atoms]

    for equation in body.equations:
        values.update(zip(equation.outvars, jaxprs.bind(equation, read(equation.invars))))
    return read(body.outputs)


def test_binding_keeps_values_and_derivatives():
    body, _ = jaxprs.trace(lambda x: (doubled(x) * X + jax.nn.relu(x)).sum(), X)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: run(body, x)[0]))(X)
    assert (value, gradient.tolist()) == (13, [0, 6, 11])


def test_only_calls_that_add_nothing_are_inlinable():
    placed = jax.jit(jnp.negative, out_shardings=jnp.ones(()).sharding)
    assert jaxprs.inlinable(last_equation(jax.jit(lambda x: -x), X))
    assert jaxprs.called(last_equation(lax.neg, X)) is None
    for function in (placed, doubled, jax.nn.relu, jax.checkpoint(lambda x: -x)):
        equation = last_equation(function, X)
        assert jaxprs.inlinable(equation) is None
        np.testing.assert_array_equal(run(jaxprs.called(equation), X)[0], function(X))


def test_the_parts_of_control_flow():
    def scan(a, b, xs):
        return lax.scan(lambda c, x: ((c[1] * a, c[0] + x), -x), (b, -b), xs, reverse=True)

    def loop(a, b):
        return lax.while_loop(lambda c: c < a, lambda c: c * a + b, b)

    one = np.float32(1)
    assert jaxprs.control_flow(last_equation(scan, one, one, X))[1:] == (1, 2, 3, True, 1)
    assert jaxprs.control_flow(last_equation(loop, one, one))[2:] == (1, 2)
    switch = last_equation(lambda i, x: lax.switch(i, [lax.neg, lax.abs, lax.sin], x), 0, X)
    assert len(jaxprs.control_flow(switch).branches) == 3
    assert jaxprs.control_flow(last_equation(lax.neg, X)) is None
