"""Real objects of other libraries, each with a use that its own library makes of it.

Each maker is a function of `n`, which is 1 for the data and 2 for a `like` with other values.
It gives the object, and a function of such an object whose result depends on its values.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import require

OBJECTS = {}
X = np.array([0.3, 0.6], np.float32)


def real(make):
    OBJECTS[make.__name__] = functools.cache(make)
    return make


def key(n):
    return jax.random.PRNGKey(n)


def vector(n):
    return jnp.array([5.0, -1.0]) * n


def scales(n):
    return jnp.array([0.1, 2.0]) * n


def matrix(n):
    return jnp.array([[2.0, 0.5], [0.5, 1.0]]) * n


def log_prob(distribution):
    return distribution.log_prob(X)


# Physics and environments

PENDULUM = """
<mujoco><worldbody><body pos="0 0 1"><joint name="hinge" axis="0 1 0"/>
<geom type="capsule" size="0.05" fromto="0 0 0 0 0 -0.5"/></body></worldbody>
<actuator><motor joint="hinge"/></actuator></mujoco>
"""


@functools.cache
def pendulum():
    mjx = require("mujoco.mjx")
    return mjx, mjx.put_model(require("mujoco").MjModel.from_xml_string(PENDULUM))


@functools.cache
def positions_of_bodies():
    mjx, _ = pendulum()
    return jax.jit(lambda model, data: mjx.kinematics(model, data).geom_xpos)


@real
def mjx_data(n):
    mjx, model = pendulum()
    data = mjx.make_data(model).replace(qpos=jnp.array([0.3 * n]))
    return data, lambda data: positions_of_bodies()(model, data)


@real
def mjx_model(n):
    mjx, model = pendulum()
    data = mjx.make_data(model)
    return model.replace(body_pos=model.body_pos * n), lambda m: positions_of_bodies()(m, data)


@functools.cache
def brax_forward():
    return jax.jit(lambda system: require("brax.kinematics").forward(system, X[:1], X[1:])[0].pos)


@real
def brax_system(n):
    system = require("brax.io.mjcf").loads(PENDULUM)
    moved = system.link.transform.replace(pos=system.link.transform.pos * n)
    return system.replace(link=system.link.replace(transform=moved)), brax_forward()


@real
def brax_state(n):
    env = require("brax.envs").get_environment("fast")
    state = env.step(env.reset(key(n)), jnp.array([3.0 - 2 * n]))
    return state, lambda state: env.step(state, jnp.ones(1)).obs


@real
def gymnax_state(n):
    env, params = require("gymnax").make("CartPole-v1")
    return env.reset(key(n), params)[1], lambda state: env.step(key(0), state, 1, params)[0]


@real
def gymnax_params(n):
    env, params = require("gymnax").make("CartPole-v1")
    state = env.reset(key(0), params)[1]
    return params.replace(force_mag=8.0 * n), lambda params: env.step(key(0), state, 1, params)[0]


@functools.cache
def knapsack():
    env = require("jumanji").make("Knapsack-v1")
    return jax.jit(env.reset), jax.jit(env.step)


@real
def jumanji_state(n):
    reset, step = knapsack()
    return reset(key(n))[0], lambda state: step(state, 1)[1].reward


@real
def jumanji_time_step(n):
    return knapsack()[0](key(n))[1], lambda step: (step.first(), step.observation.weights)


@functools.cache
def replay_buffer(kind):
    buffer = getattr(require("flashbax"), kind)(max_length=4, min_length=1, sample_batch_size=2)
    return buffer.init, jax.jit(buffer.add), jax.jit(buffer.sample)


def filled_buffer(kind, n):
    init, add, sample = replay_buffer(kind)
    state = init({"obs": vector(0)})
    for step in range(3):
        state = add(state, {"obs": vector(n + step)})
    return state, lambda state: sample(state, key(0)).experience


@real
def flashbax_items(n):
    return filled_buffer("make_item_buffer", n)


@real
def flashbax_priorities(n):
    return filled_buffer("make_prioritised_flat_buffer", n)


# Models


@real
def haiku_params_and_state(n):
    hk = require("haiku")
    model = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), True))
    return model.init(key(n), matrix(1)), lambda both: model.apply(*both, None, matrix(1))


@real
def haiku_flat_mapping(n):
    hk = require("haiku")
    model = hk.transform(lambda x: hk.Linear(2)(x))
    params = hk.data_structures.to_immutable_dict(model.init(key(n), X))
    return params, lambda params: model.apply(params, None, X)


@real
def penzai_named_array(n):
    pz = require("penzai.pz")
    return pz.nx.wrap(matrix(n), "a", "b"), lambda x: x.untag("a").sum().unwrap("b")


@real
def penzai_model(n):
    pz = require("penzai.pz")
    model = pz.nn.Affine.from_config("layer", key(n), {"a": 2}, {"b": 3})
    return pz.freeze_variables(model), lambda model: model(pz.nx.wrap(X, "a")).unwrap("b")


@real
def qwix_array(n):
    qwix = require("qwix")
    return qwix.quantize(matrix(n), jnp.int8, channelwise_axes=[0]), qwix.dequantize


@real
def jraph_graph(n):
    jraph = require("jraph")
    one = jnp.array([1])
    graph = jraph.GraphsTuple(matrix(n), None, one, one - 1, None, one + 1, one)
    return graph, jraph.GraphConvolution(lambda nodes: 2 * nodes)


@real
def e3nn_array(n):
    e3nn = require("e3nn_jax")
    return e3nn.IrrepsArray("0e + 1o", jnp.arange(4.0) * n), lambda x: e3nn.norm(x).array


@real
def e3nn_chunks(n):
    e3nn = require("e3nn_jax")
    chunks = [jnp.ones((1, 1)) * n, jnp.ones((1, 3))]
    return e3nn.from_chunks("0e + 1o", chunks, ()), lambda x: x.chunks


@real
def jaxlie_pose(n):
    pose = require("jaxlie").SE3.exp(jnp.arange(6.0) / (8 * n))
    return pose, lambda pose: pose.apply(jnp.ones(3))


@real
def jax_optimizer_state(n):
    init, update, params = require("jax.example_libraries.optimizers").adam(0.1)
    return init({"w": vector(n)}), lambda state: params(update(0, {"w": X}, state))


# Distributions


@real
def distrax_normal(n):
    return require("distrax").Normal(vector(n), scales(n)), log_prob


@real
def distrax_categorical(n):
    return require("distrax").Categorical(logits=vector(n)), lambda d: (d.probs, d.entropy())


@real
def distrax_diagonal_normal(n):
    return require("distrax").MultivariateNormalDiag(vector(n), scales(n)), log_prob


@real
def distrax_transformed(n):
    distrax = require("distrax")
    normal = distrax.Normal(vector(n), scales(n))
    squashed = distrax.Transformed(normal, distrax.ScalarAffine(vector(n), scale=scales(n)))
    return squashed, log_prob


def tfd():
    return require("tensorflow_probability.substrates.jax").distributions


@real
def tfp_normal(n):
    return tfd().Normal(vector(n), scales(n)), log_prob


@real
def tfp_diagonal_normal(n):
    return tfd().MultivariateNormalDiag(vector(n), scales(n)), log_prob


@real
def tfp_independent(n):
    return tfd().Independent(tfd().Normal(vector(n), scales(n)), 1), log_prob


@real
def numpyro_normal(n):
    return require("numpyro.distributions").Normal(5.0 * n, 0.125 * n), log_prob


@real
def numpyro_multivariate_normal(n):
    normal = require("numpyro.distributions").MultivariateNormal(vector(n), matrix(n))
    return normal, lambda d: (log_prob(d), d.covariance_matrix, d.precision_matrix)


@real
def numpyro_independent(n):
    return require("numpyro.distributions").Normal(vector(n), scales(n)).to_event(1), log_prob


@real
def numpyro_categorical(n):
    return require("numpyro.distributions").Categorical(logits=vector(n)), lambda d: d.probs


@real
def numpyro_transformed(n):
    return require("numpyro.distributions").LogNormal(vector(n), scales(n)), log_prob


@real
def numpyro_svi_state(n):
    numpyro, infer = require("numpyro"), require("numpyro.infer")

    def guide():
        numpyro.sample("x", numpyro.distributions.Normal(numpyro.param("loc", 1.0 * n)))

    def model():
        numpyro.sample("x", numpyro.distributions.Normal())

    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.1), infer.Trace_ELBO())
    return svi.init(key(n)), svi.get_params


# Solvers


def decay(t, y, args):
    return -y


@real
def diffrax_solution(n):
    diffrax = require("diffrax")
    saved = diffrax.SaveAt(t1=True, dense=True)
    term, solver = diffrax.ODETerm(decay), diffrax.Euler()
    solution = diffrax.diffeqsolve(term, solver, 0, 1, 0.25, vector(n), saveat=saved, max_steps=8)
    return solution, lambda s: (s.evaluate(0.5), s.result == diffrax.RESULTS.successful)


@real
def lineax_operator(n):
    lineax = require("lineax")
    operator = lineax.MatrixLinearOperator(matrix(n), lineax.positive_semidefinite_tag)
    return operator, lambda operator: lineax.linear_solve(operator, X).value


@real
def lineax_solution(n):
    lineax = require("lineax")
    solution = lineax.linear_solve(lineax.MatrixLinearOperator(matrix(n)), X)
    return solution, lambda s: (s.value, s.result == lineax.RESULTS.successful)
