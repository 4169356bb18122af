import collections
import dataclasses

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tree
from dm_env import specs
from flax import struct

import treekit as tk
from tests.replay.common import assert_same_bits, queue, replay, row
from tests.replay.servers import size
from tests.support import require

acme = require("acme")
adders = require("acme.adders.reverb")
datasets = require("acme.datasets")
loggers = require("acme.utils.loggers")

STEPS = 4
TABLE = {"priority_fns": {"table": None}}


@struct.dataclass
class Observation:
    z: np.ndarray
    a: np.ndarray
    half: np.ndarray
    task: str = struct.field(pytree_node=False, default="count")


@struct.dataclass
class Action:
    turn: np.ndarray
    force: np.ndarray


@struct.dataclass
class Memory:
    hidden: np.ndarray
    key: jax.Array
    spare: None = None


def observation(t):
    return Observation(np.float32([t, t]), np.float32([-t, -t]), np.array(t / 2, jnp.bfloat16))


def action(t):
    return Action(np.int32(t % 3), np.float32([t / 10]))


def memory(t):
    return Memory(jnp.full(3, t + 1, jnp.bfloat16), jax.random.key(t + 1))


class Counter(dm_env.Environment):
    """Its rewards and discounts are Python floats, though its specs say float32."""

    closed = False

    def __init__(self):
        self.actions = []

    def reset(self):
        self.t = 0
        return dm_env.restart(observation(0))

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        end = dm_env.termination if self.t == STEPS else dm_env.transition
        return end(float(self.t), observation(self.t))

    def observation_spec(self):
        return Observation(
            specs.BoundedArray((2,), np.float32, 0, [STEPS, 9], name="z"),
            specs.Array((2,), np.float32),
            specs.BoundedArray((), jnp.bfloat16, 0, 9),
        )

    def action_spec(self):
        return Action(specs.DiscreteArray(3), specs.BoundedArray((1,), np.float32, -1, 1))

    def reward_spec(self):
        return specs.Array((), np.float32)

    def discount_spec(self):
        return specs.BoundedArray((), np.float32, 0, 1)

    def close(self):
        self.closed = True


class Actor(acme.Actor):
    def __init__(self, adder, convert=lambda name, value: value, extras=memory):
        self.adder, self.convert, self.extras = adder, convert, extras

    def observe_first(self, timestep):
        self.t = 0
        self.adder.add_first(timestep)

    def select_action(self, observation):
        return self.convert("action", action(self.t))

    def observe(self, action, next_timestep):
        self.adder.add(action, next_timestep, self.convert("extras", self.extras(self.t)))
        self.t += 1

    def update(self, wait=False):
        pass


ADAPTER = tk.acme.Adapter(observation=observation(0), action=action(0), extras=memory(0))


def signature_of(kind, adapter=ADAPTER, env=None, **options):
    spec = acme.make_environment_spec(adapter.environment(env or Counter()))
    return kind.signature(spec, adapter.extras_spec, **options)


def run_episode(env, actor):
    acme.EnvironmentLoop(env, actor, logger=loggers.NoOpLogger()).run(num_episodes=1)


def sample(client):
    """Everything in a queue, as Acme's dataset gives it: TensorFlow's tensors."""
    count = size(client)
    dataset = datasets.make_reverb_dataset(
        client.server_address, count, None, "table", 1, max_in_flight_samples_per_worker=count
    )
    assert count
    return next(iter(dataset)).data


def drain(client):
    """The same through reverb's client, which leaves no thread waiting on the empty queue."""
    items = client.sample(
        "table", size(client), emit_timesteps=False, unpack_as_table_signature=True
    )
    return tree.map_structure(lambda *rows: np.stack(rows), *(item.data for item in items))


CONVERSIONS = {
    "classes": lambda name, value: value,
    "encoded": lambda name, value: getattr(ADAPTER, name).encode(value),
    "on the device": lambda name, value: jax.device_put(getattr(ADAPTER, name).encode(value)),
    "to_builtins": lambda name, value: tk.to_builtins(value),
    "namedtuples": lambda name, value: tk.to_builtins(value, records="namedtuple"),
}


@pytest.mark.parametrize("form", ["unwrapped", *CONVERSIONS])
def test_n_step_transitions(serve, form):
    client = serve(queue(signature_of(adders.NStepTransitionAdder)))
    adder = ADAPTER.adder(adders.NStepTransitionAdder(client, 2, 0.5, **TABLE))
    env = Counter()
    if form == "unwrapped":
        run_episode(env, Actor(adder))
    else:
        run_episode(ADAPTER.environment(env), Actor(adder, CONVERSIONS[form]))
    assert_same_bits(env.actions, [action(t) for t in range(STEPS)])
    batch = ADAPTER.decode(drain(client))
    assert type(batch) is acme.types.Transition
    assert batch.reward.tolist() == [1, 1 + 2 / 2, 2 + 3 / 2, 3 + 4 / 2, 4]
    assert batch.discount.tolist() == [1, 0.5, 0.5, 0, 0]
    for index, (start, stop) in enumerate([(0, 1), (0, 2), (1, 3), (2, 4), (3, 4)]):
        got = row(batch, index)
        assert_same_bits(
            (got.observation, got.action, got.extras, got.next_observation),
            (observation(start), action(start), memory(start), observation(stop)),
        )


PADDING = Memory(np.zeros(3, jnp.bfloat16), jax.random.wrap_key_data(np.zeros(2, np.uint32)))


@pytest.mark.parametrize(
    ("kind", "options", "length"),
    [
        (adders.SequenceAdder, {"sequence_length": 7, "period": 7}, 7),
        (adders.EpisodeAdder, {"max_sequence_length": 7, "padding_fn": np.zeros}, 7),
        (adders.EpisodeAdder, {"max_sequence_length": 7}, None),
    ],
)
def test_sequences_and_episodes_decode_with_their_padding(serve, kind, options, length):
    client = serve(replay(signature_of(kind, sequence_length=length)))
    run_episode(Counter(), Actor(ADAPTER.adder(kind(client, **options, **TABLE))))
    data = sample(client)
    batch = ADAPTER.decode(data)
    assert type(batch) is adders.Step
    assert batch.reward.tolist() == [[1, 2, 3, 4, 0, 0, 0][: length or 5]]
    assert batch.start_of_episode[0].nonzero()[0].tolist() == [0]
    for t in range(length or 5):
        got = row(batch, (0, t))
        assert_same_bits(got.extras, memory(t) if t < STEPS else PADDING)
        expected = observation(t) if t <= STEPS else jax.tree.map(np.zeros_like, observation(0))
        assert_same_bits(got.observation, expected)
    assert_same_bits(jax.jit(ADAPTER.decode)(tree.map_structure(np.asarray, data)), batch)


def test_make_reverb_dataset_batches_transitions(serve):
    client = serve(replay(signature_of(adders.NStepTransitionAdder)))
    run_episode(Counter(), Actor(ADAPTER.adder(adders.NStepTransitionAdder(client, 1, 1, **TABLE))))
    dataset = datasets.make_reverb_dataset(client.server_address, batch_size=32, table="table")
    batch = ADAPTER.decode(next(dataset.as_numpy_iterator()).data)
    assert batch.observation.z.shape == (32, 2)
    assert batch.next_observation.z[:, 0].tolist() == batch.reward.tolist()
    assert (-batch.next_observation.a[:, 0]).tolist() == batch.extras.hidden[:, 0].tolist()


@pytest.mark.parametrize(
    "extras",
    [lambda t: np.float32(t), lambda t: np.zeros(0), lambda t: jax.random.key(t), lambda t: ()],
    ids=["0-d", "empty", "key", "none"],
)
def test_bare_extras(serve, extras):
    adapter = tk.acme.Adapter(observation(0), action(0), extras(0))
    client = serve(queue(signature_of(adders.NStepTransitionAdder, adapter)))
    adder = adapter.adder(adders.NStepTransitionAdder(client, 1, 1.0, **TABLE))
    run_episode(Counter(), Actor(adder, extras=extras))
    assert_same_bits(row(adapter.decode(drain(client)).extras, 2), extras(2))


def test_specs_keep_their_bounds_and_describe_what_the_environment_gives():
    env = ADAPTER.environment(Counter())
    spec = acme.make_environment_spec(env)
    assert type(spec.actions["turn"]) is specs.DiscreteArray
    assert spec.actions["turn"].num_values == 3
    assert spec.actions["force"] == Counter().action_spec().force
    assert spec.observations["z"].maximum.tolist() == [STEPS, 9]
    assert spec.observations["z"].name == "z"
    assert type(spec.observations["half"]) is specs.Array
    env.reset()
    timestep = env.step(tree.map_structure(lambda spec: spec.generate_value(), spec.actions))
    tree.map_structure(
        lambda spec, value: spec.validate(value),
        (spec.observations, spec.rewards, spec.discounts),
        (timestep.observation, timestep.reward, timestep.discount),
    )
    env.close()
    assert env.closed


def test_an_adapter_is_built_from_specs_or_codecs():
    env = Counter()
    extras = {"level": specs.DiscreteArray(5), "name": "agent"}
    adapter = tk.acme.Adapter(env.observation_spec(), tk.Codec(action(0)), extras)
    assert adapter.extras_spec["level"].num_values == 5
    assert list(adapter.extras_spec) == ["level"]
    wire = adapter.environment(env).reset().observation
    assert_same_bits(adapter.observation.decode(wire), observation(0))


def test_an_environment_whose_specs_disagree_is_refused():
    like = {"z": np.zeros(3, np.float32), "half": np.zeros((), jnp.bfloat16), "b": 0.0}
    with pytest.raises(tk.TreeError, match="3 faults") as caught:
        tk.acme.Adapter(like, action(0)).environment(Counter())
    for line in ("observation.a: unexpected", "observation.b: missing", "observation.z: the env"):
        assert line in str(caught.value)


def test_a_table_made_for_other_names_is_refused_though_acme_would_fill_it(serve):
    signature = signature_of(adders.SequenceAdder, sequence_length=2)
    renamed = {"b" if name == "a" else name: spec for name, spec in signature.observation.items()}
    client = serve(queue(signature._replace(observation=renamed)))
    inner = adders.SequenceAdder(client, 2, 2, **TABLE)
    for adder in (inner, acme.adders.ForkingAdder([inner])):
        with pytest.raises(tk.TreeError, match=r"(?s)observation\.a: .*observation\.b: "):
            ADAPTER.adder(adder).add_first(Counter().reset())


@pytest.mark.parametrize(
    ("change", "path", "message"),
    [
        ({"action": action(0).replace(turn=np.float32(1))}, ("action", "turn"), "float32"),
        ({"action": {"turn": 1}}, ("action", "force"), "missing"),
        ({"action": tk.stack([action(0)] * 2)}, ("action", "force"), "leading axes"),
        ({"extras": ()}, ("extras", "hidden"), "missing"),
        ({"observation": observation(1).replace(task="x")}, ("observation", "task"), "static"),
        ({"reward": "high"}, ("reward",), "can't hold 'high'"),
        ({"reward": np.ones(1)}, ("reward",), "the shape is"),
        ({"discount": 1e300}, ("discount",), "float32 can't hold"),
    ],
)
def test_a_refused_step_leaves_the_adder_in_step(serve, change, path, message):
    client = serve(queue(signature_of(adders.NStepTransitionAdder)))
    adder = ADAPTER.adder(adders.NStepTransitionAdder(client, 1, 1.0, **TABLE))
    adder.add_first(dm_env.restart(observation(0)))

    def add(action, extras, **timestep):
        adder.add(action, dm_env.TimeStep(dm_env.StepType.MID, **timestep), extras)

    good = {"action": action(0), "extras": memory(0), "observation": observation(1)}
    good |= {"reward": 1.0, "discount": 1.0}
    with pytest.raises(tk.TreeError, match=message) as caught:
        add(**good | change)
    assert caught.value.path == path
    add(**good)
    adder.reset()
    batch = ADAPTER.decode(drain(client))
    assert (batch.observation.z.tolist(), batch.next_observation.z.tolist()) == ([[0, 0]], [[1, 1]])


def test_extras_that_the_adapter_was_not_told_of_are_refused(serve):
    adapter = tk.acme.Adapter(observation(0), action(0))
    client = serve(queue(signature_of(adders.NStepTransitionAdder, adapter)))
    adder = adapter.adder(adders.NStepTransitionAdder(client, 1, 1.0, **TABLE))
    with pytest.raises(tk.TreeError, match=r"(?s)In the extras.*hidden: unexpected"):
        run_episode(Counter(), Actor(adder))


def test_nested_rewards_and_a_wider_discount(serve):
    Rewards = dataclasses.make_dataclass("Rewards", ["task", "bonus"])

    class Rewarding(Counter):
        def step(self, action):
            return super().step(action)._replace(reward=Rewards(1.0, np.float32(2)))

        def reward_spec(self):
            return Rewards(specs.Array((), np.float32), specs.Array((), np.float32))

        def discount_spec(self):
            return specs.BoundedArray((), np.float64, 0, 1)

    client = serve(queue(signature_of(adders.NStepTransitionAdder, env=Rewarding())))
    adder = ADAPTER.adder(adders.NStepTransitionAdder(client, 1, 1.0, **TABLE))
    run_episode(ADAPTER.environment(Rewarding()), Actor(adder))
    rewards = ADAPTER.decode(drain(client)).reward
    assert (rewards["task"].tolist(), rewards["bonus"].tolist()) == ([1] * STEPS, [2] * STEPS)


def test_what_is_no_sample_or_too_deep_is_refused():
    with pytest.raises(tk.TreeError, match=r"Pass sample\.data"):
        ADAPTER.decode({"observation": 0})
    deep = 0.0
    for _ in range(31):
        deep = {"a": deep}
    with pytest.raises(tk.TreeError, match=r"^observation\.a.* nested deeper"):
        tk.acme.Adapter(deep, 0)


FLOAT = specs.Array((), np.float32)
Parts = collections.namedtuple("Parts", "task energy")
KINDS = {
    "n-step": (adders.NStepTransitionAdder, (1, 1.0), {}),
    "sequence": (adders.SequenceAdder, (3, 3), {"sequence_length": 3}),
    "episode": (adders.EpisodeAdder, (3,), {"sequence_length": 3}),
}


def rewarding(reward_spec, discount_spec=FLOAT, reward=None):
    env = Counter()
    env.reward_spec, env.discount_spec = lambda: reward_spec, lambda: discount_spec
    env.step = lambda action: dm_env.transition(reward, observation(1))
    return env


def stored_rewards(serve, kind, env, good, bad=(), discount=1.0, signed=True):
    """Adds `good` twice, and before the second every (change, path) of `bad`, which must fail."""
    cls, arguments, options = KINDS[kind]
    signature = signature_of(cls, env=env, **options)
    client = serve(queue(signature if signed else None))
    adder = ADAPTER.adder(cls(client, *arguments, **TABLE))
    adder.add_first(dm_env.restart(observation(0)))
    timestep = dm_env.transition(good, observation(1), discount)
    adder.add(action(0), timestep, memory(0))
    for change, path in bad:
        with pytest.raises(tk.TreeError) as caught:
            adder.add(action(9), timestep._replace(**change), memory(9))
        assert caught.value.path == path
    adder.add(action(1), timestep._replace(step_type=dm_env.StepType.LAST), memory(1))
    adder.reset()
    items = [item.data for item in client.sample("table", size(client), emit_timesteps=False)]
    data = tree.unflatten_as(signature, [np.stack(column) for column in zip(*items)])
    assert data.action["turn"].ravel()[:2].tolist() == [0, 1]
    return tree.map_structure(lambda leaf: leaf.ravel()[:2].tolist(), data.reward)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("spec", "good"),
    [
        ({"energy": FLOAT, "task": FLOAT}, Parts(1.0, -5.0)),
        (Parts(FLOAT, FLOAT), {"task": 1.0, "energy": -5.0}),
    ],
)
def test_nested_rewards_go_by_name(serve, kind, spec, good):
    bad = [
        ({"reward": {"task": 1.0, "work": -5.0}}, ("reward", "work")),
        ({"reward": {"task": 1.0}}, ("reward", "energy")),
        ({"reward": {"task": 1.0, "energy": None}}, ("reward", "energy")),
        ({"reward": 1.0}, ("reward",)),
    ]
    rewards = stored_rewards(serve, kind, rewarding(spec), good, bad)
    assert tk.to_flat(rewards) == tk.to_flat({"task": [1, 1], "energy": [-5, -5]})


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_reward_or_discount_leaves_nothing_behind(serve, kind, signed):
    values = (np.ones(1), None, "high")
    bad = [({name: value}, (name,)) for name in ("reward", "discount") for value in values]
    assert stored_rewards(serve, kind, Counter(), 2.0, bad, signed=signed) == [2, 2]


def test_the_n_step_adder_still_spreads_one_reward_over_nested_discounts(serve):
    env = rewarding(FLOAT, {"energy": FLOAT, "task": specs.Array((2,), np.float32)})
    rewards = stored_rewards(serve, "n-step", env, 2.0, discount=Parts(np.ones(2), 0.5))
    assert rewards == {"energy": [2, 2], "task": [2, 2]}


def test_the_environment_matches_rewards_by_name():
    spec = {"energy": FLOAT, "task": FLOAT}
    timestep = ADAPTER.environment(rewarding(spec, spec, Parts(1, -5))).step(action(0))
    assert timestep.reward == {"energy": -5, "task": 1}
    assert timestep.discount == {"energy": 1, "task": 1}
    with pytest.raises(tk.TreeError, match=r"reward\.work: unexpected"):
        ADAPTER.environment(rewarding(spec, reward={"task": 1, "work": 2})).step(action(0))


def test_a_table_with_the_same_names_in_another_order_is_refused(serve):
    signature = signature_of(adders.NStepTransitionAdder)
    swapped = collections.namedtuple("Swapped", "z half a")(**signature.observation)
    client = serve(queue(signature._replace(observation=swapped)))
    adder = ADAPTER.adder(adders.NStepTransitionAdder(client, 1, 1.0, **TABLE))
    with pytest.raises(tk.TreeError, match="another order"):
        adder.add_first(Counter().reset())
