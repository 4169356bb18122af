"""Small models made of each JAX framework's own layers, named as that framework's users do.

Only names and shapes are taken from them, so they compute no more than it takes to get those.
"""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

WIDTH, HEADS, HIDDEN, VOCAB, LENGTH, DEPTH = 32, 4, 128, 99, 20, 3
TOKENS, IMAGE = jnp.zeros((1, LENGTH), int), jnp.zeros((1, 16, 16, 3))
KEY = jax.random.key(0)


def linen(name, function):
    """A compact linen module of this class name."""
    return type(name, (nn.Module,), {"__call__": nn.compact(lambda self, *xs: function(self, *xs))})


def init_linen(function, *inputs):
    return jax.eval_shape(linen("Model", function)().init, KEY, *inputs)


def init_haiku(function, *inputs):
    params, state = jax.eval_shape(hk.transform_with_state(function).init, KEY, *inputs)
    return {"params": params, "state": state} if state else params


def scanned(block, name, axis=0):
    step = linen("Block", lambda self, x, _: (block(self, x), None))
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": DEPTH}
    return lambda x: nn.scan(step, **options)(name=name)(x, None)[0]


def nnx_module(**fields):
    module = type("Module", (nnx.Module,), {})()
    for name, value in fields.items():
        setattr(module, name, nnx.List(value) if isinstance(value, list) else value)
    return module


def nnx_stack(make, count=DEPTH):
    return nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(KEY, count))


def init_nnx(make):
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def eqx_module(**fields):
    return type("Module", (eqx.Module,), {"__annotations__": dict.fromkeys(fields, object)})(
        **fields
    )


def linear(i, o, bias=True):
    return eqx.nn.Linear(i, o, bias, key=KEY)


def eqx_attention(bias=True):
    flags = {f"use_{part}_bias": bias for part in ("query", "key", "value", "output")}
    return eqx.nn.MultiheadAttention(HEADS, WIDTH, **flags, key=KEY)


def nnx_attention(r):
    return nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=r)


def dense_pair(_, x):
    x = nn.Dense(HIDDEN)(x)
    return nn.Dense(WIDTH)(x)


def linen_block(_, x):
    x = nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
    return linen("MlpBlock", dense_pair)()(nn.LayerNorm()(x))


def haiku_blocks(x, cross=False):
    """Laid out as in Haiku's own example: every layer numbered straight through."""
    for _ in range(DEPTH):
        for _ in range(1 + cross):
            x = hk.LayerNorm(-1, True, True)(x)
            x = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=jnp.zeros)(x, x, x)
        x = hk.Sequential([hk.Linear(HIDDEN), hk.Linear(WIDTH)])(hk.LayerNorm(-1, True, True)(x))
    return x


def vit_linen(scan=False):
    def encoder(self, x):
        x += linen(
            "Positions", lambda s: s.param("pos_embedding", nn.initializers.zeros, (1, 17, WIDTH))
        )(name="posembed_input")()[:, 1:]
        if scan:
            x = scanned(linen_block, "encoderblock")(x)
        for n in range(0 if scan else DEPTH):
            x = linen("Block", linen_block)(name=f"encoderblock_{n}")(x)
        return nn.LayerNorm(name="encoder_norm")(x)

    def model(self, x):
        x = nn.Conv(WIDTH, (4, 4), 4, name="embedding")(x).reshape(1, -1, WIDTH)
        self.param("cls", nn.initializers.zeros, (1, 1, WIDTH))
        return nn.Dense(10, name="head")(linen("Encoder", encoder)(name="Transformer")(x))

    return init_linen(model, IMAGE)


def vit_nnx():
    def block(r):
        mlp = nnx.Sequential(
            nnx.Linear(WIDTH, HIDDEN, rngs=r), nnx.gelu, nnx.Linear(HIDDEN, WIDTH, rngs=r)
        )
        return nnx_module(
            norm1=nnx.LayerNorm(WIDTH, rngs=r),
            attn=nnx_attention(r),
            norm2=nnx.LayerNorm(WIDTH, rngs=r),
            mlp=mlp,
        )

    return init_nnx(
        lambda r: nnx_module(
            patch_embeddings=nnx.Conv(3, WIDTH, (4, 4), rngs=r),
            position_embeddings=nnx.Param(jnp.zeros((1, 17, WIDTH))),
            cls_token=nnx.Param(jnp.zeros((1, 1, WIDTH))),
            encoder=nnx.Sequential(*[block(r) for _ in range(DEPTH)]),
            final_norm=nnx.LayerNorm(WIDTH, rngs=r),
            classifier=nnx.Linear(WIDTH, 10, rngs=r),
        )
    )


def vit_equinox():
    def block():
        norms = {f"layer_norm{k}": eqx.nn.LayerNorm(WIDTH) for k in (1, 2)}
        return eqx_module(
            **norms,
            attention=eqx_attention(),
            linear1=linear(WIDTH, HIDDEN),
            linear2=linear(HIDDEN, WIDTH),
        )

    return eqx_module(
        patch_embedding=eqx_module(conv=eqx.nn.Conv2d(3, WIDTH, 4, key=KEY)),
        positional_embedding=jnp.zeros((17, WIDTH)),
        cls_token=jnp.zeros((1, WIDTH)),
        attention_blocks=[block() for _ in range(DEPTH)],
        mlp=eqx.nn.Sequential([eqx.nn.LayerNorm(WIDTH), linear(WIDTH, 10)]),
    )


def gpt_linen():
    """Nothing is given a name."""

    def block(_, x):
        x = nn.LayerNorm()(x)
        for _ in "qkvo":
            x = nn.Dense(WIDTH)(x)
        return dense_pair(_, nn.LayerNorm()(x))

    def model(_, tokens):
        x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(tokens)
        for _ in range(DEPTH):
            x = linen("Block", block)()(x)
        return nn.Dense(VOCAB, use_bias=False)(nn.LayerNorm()(x))

    return init_linen(model, TOKENS)


def gpt_nnx():
    def block(r):
        return nnx_module(
            attention_norm=nnx.LayerNorm(WIDTH, rngs=r),
            attention=nnx_attention(r),
            mlp_norm=nnx.LayerNorm(WIDTH, rngs=r),
            up=nnx.Linear(WIDTH, HIDDEN, rngs=r),
            down=nnx.Linear(HIDDEN, WIDTH, rngs=r),
        )

    return init_nnx(
        lambda r: nnx_module(
            tokens=nnx.Embed(VOCAB, WIDTH, rngs=r),
            positions=nnx.Embed(LENGTH, WIDTH, rngs=r),
            layers=nnx_stack(block),
            norm=nnx.LayerNorm(WIDTH, rngs=r),
        )
    )


def gpt_equinox():
    def block():
        return eqx_module(
            pre_norm=eqx.nn.LayerNorm(WIDTH),
            attn=eqx_module(to_qkv=linear(WIDTH, 3 * WIDTH), to_out=linear(WIDTH, WIDTH)),
            post_norm=eqx.nn.LayerNorm(WIDTH),
            ff=eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, key=KEY),
        )

    return eqx_module(
        tok_emb=eqx.nn.Embedding(VOCAB, WIDTH, key=KEY),
        pos_emb=eqx.nn.Embedding(LENGTH, WIDTH, key=KEY),
        blocks=[block() for _ in range(DEPTH)],
        out_norm=eqx.nn.LayerNorm(WIDTH),
        head=linear(WIDTH, VOCAB, False),
    )


def gpt_haiku():
    def model(tokens):
        x = hk.Embed(VOCAB, WIDTH)(tokens) + hk.get_parameter(
            "positional_embeddings", (LENGTH, WIDTH), init=jnp.zeros
        )
        x = hk.to_module(lambda x: hk.LayerNorm(-1, True, True)(haiku_blocks(x)))(
            name="transformer"
        )(x)
        return hk.Linear(VOCAB, with_bias=False)(x)

    return init_haiku(model, TOKENS)


def llama_linen(axis):
    def attention(_, x):
        q, _, _ = (
            nn.DenseGeneral((heads, 8), use_bias=False, name=name)(x)
            for name, heads in [("query", 4), ("key", 2), ("value", 2)]
        )
        return nn.DenseGeneral(WIDTH, (-2, -1), use_bias=False, name="out")(q)

    def mlp(_, x):
        x = nn.Dense(88, False, name="wi_0")(x) * nn.Dense(88, False, name="wi_1")(x)
        return nn.Dense(WIDTH, False, name="wo")(x)

    def block(_, x):
        x = linen("Attention", attention)(name="self_attention")(
            nn.RMSNorm(name="pre_self_attention_layer_norm")(x)
        )
        return linen("Mlp", mlp)(name="mlp")(nn.RMSNorm(name="post_self_attention_layer_norm")(x))

    def model(_, tokens):
        x = scanned(block, "layers", axis)(nn.Embed(VOCAB, WIDTH, name="token_embedder")(tokens))
        return nn.Dense(VOCAB, False, name="logits_dense")(nn.RMSNorm(name="decoder_norm")(x))

    return init_linen(model, TOKENS)


def llama_equinox():
    def block():
        sizes = {"wq": WIDTH, "wk": 16, "wv": 16, "wo": WIDTH}
        return eqx_module(
            attention=eqx_module(
                **{name: linear(WIDTH, size, False) for name, size in sizes.items()}
            ),
            feed_forward=eqx_module(
                w1=linear(WIDTH, 88, False),
                w2=linear(88, WIDTH, False),
                w3=linear(WIDTH, 88, False),
            ),
            attention_norm=eqx.nn.RMSNorm(WIDTH, use_bias=False),
            ffn_norm=eqx.nn.RMSNorm(WIDTH, use_bias=False),
        )

    return eqx_module(
        tok_embeddings=eqx.nn.Embedding(VOCAB, WIDTH, key=KEY),
        layers=[block() for _ in range(DEPTH)],
        norm=eqx.nn.RMSNorm(WIDTH, use_bias=False),
        output=linear(WIDTH, VOCAB, False),
    )


def llama_nnx(experts=0):
    def dense(r, i, o):
        return nnx.Linear(i, o, use_bias=False, rngs=r)

    def mlp(r):
        return nnx_module(gate_up=dense(r, WIDTH, 176), down=dense(r, 88, WIDTH))

    def block(r):
        fields = {
            "ln1": nnx.RMSNorm(WIDTH, rngs=r),
            "ln2": nnx.RMSNorm(WIDTH, rngs=r),
            "qkv": dense(r, WIDTH, 64),
            "proj": dense(r, WIDTH, WIDTH),
        }
        if experts:
            return nnx_module(
                **fields, router=dense(r, WIDTH, experts), experts=nnx_stack(mlp, experts)
            )
        return nnx_module(**fields, ffn=mlp(r))

    return init_nnx(
        lambda r: nnx_module(
            embed=nnx.Embed(VOCAB, WIDTH, rngs=r),
            blocks=[block(r) for _ in range(DEPTH)],
            ln_f=nnx.RMSNorm(WIDTH, rngs=r),
            unembed=dense(r, WIDTH, VOCAB),
        )
    )


def experts_linen():
    def block(self, x):
        for name, size in {"q": WIDTH, "k": 16, "v": 16, "o": WIDTH, "router": 4}.items():
            nn.Dense(size, False, name=name)(x)
        for name, shape in {
            "w_gate": (WIDTH, 88),
            "w_up": (WIDTH, 88),
            "w_down": (88, WIDTH),
        }.items():
            self.param(name, nn.initializers.zeros, (4, *shape))
        return nn.RMSNorm()(nn.RMSNorm()(x))

    def model(_, tokens):
        x = scanned(block, "stack")(nn.Embed(VOCAB, WIDTH)(tokens))
        return nn.Dense(VOCAB, False)(nn.RMSNorm()(x))

    return init_linen(model, TOKENS)


STAGES = (8, 16, 32, 64)


def resnet_blocks(depths, expansion):
    """Each block's stage, place in it, channels in, convolutions, and whether it has a shortcut."""
    before = 64
    for stage, (width, depth) in enumerate(zip(STAGES, depths)):
        for place in range(depth):
            convs = [(width, 3)] * 2 if expansion == 1 else [(width, 1), (width, 3), (4 * width, 1)]
            yield stage, place, before, convs, place == 0
            before = width * expansion


def resnet_linen(depths, expansion, style):
    """As in Flax's example ("named"); with no names ("blocks"); or all in one module ("flat")."""

    def unit(x, width, size, suffix=None):
        x = nn.Conv(width, (size, size), use_bias=False, name=suffix and f"conv_{suffix}")(x)
        return nn.BatchNorm(
            True, name=suffix and f"{'bn' if suffix == 'init' else 'norm'}_{suffix}"
        )(x)

    def model(self, x):
        x = unit(x, 64, 7, "init" if style == "named" else None)
        for *_, convs, shortcut in resnet_blocks(depths, expansion):

            def block(_, x, convs=convs, shortcut=shortcut):
                y = x
                for conv in convs:
                    y = unit(y, *conv)
                return y + (
                    unit(x, y.shape[-1], 1, "proj" if style == "named" else None) if shortcut else x
                )

            x = block(self, x) if style == "flat" else linen("ResNetBlock", block)()(x)
        return nn.Dense(10)(x)

    return init_linen(model, IMAGE)


def resnet_haiku(depths, expansion):
    def model(x):
        widths = [width * expansion for width in STAGES]
        return hk.nets.ResNet(depths, 10, bottleneck=expansion > 1, channels_per_group=widths)(
            x, True
        )

    return init_haiku(model, IMAGE)


def resnet_nnx(depths, expansion):
    def unit(r, i, o, size):
        return nnx_module(
            conv=nnx.Conv(i, o, (size, size), use_bias=False, rngs=r), bn=nnx.BatchNorm(o, rngs=r)
        )

    def model(r):
        blocks = []
        for *_, before, convs, shortcut in resnet_blocks(depths, expansion):
            widths = [before, *(width for width, _ in convs)]
            fields = {name: unit(r, i, *conv) for name, i, conv in zip("abc", widths, convs)}
            blocks.append(
                nnx_module(**fields, skip=unit(r, before, widths[-1], 1) if shortcut else None)
            )
        return nnx_module(
            stem=unit(r, 3, 64, 7), blocks=blocks, head=nnx.Linear(widths[-1], 10, rngs=r)
        )

    return init_nnx(model)


def resnet_equinox(depths, expansion):
    def unit(i, o, size):
        return [
            eqx.nn.Conv2d(i, o, size, use_bias=False, key=KEY),
            eqx.nn.BatchNorm(o, "batch", mode="ema"),
        ]

    def model():
        stages = [[] for _ in STAGES]
        for stage, _, before, convs, shortcut in resnet_blocks(depths, expansion):
            widths = [before, *(width for width, _ in convs)]
            body = [
                layer
                for i, conv in zip(widths, convs)
                for layer in (*unit(i, *conv), eqx.nn.Lambda(jax.nn.relu))
            ]
            stages[stage].append(
                eqx_module(
                    body=eqx.nn.Sequential(body),
                    shortcut=unit(before, widths[-1], 1) if shortcut else None,
                )
            )
        return eqx_module(stem=unit(3, 64, 7), stages=stages, fc=linear(widths[-1], 10))

    return dict(zip(("model", "state"), eqx.filter_eval_shape(eqx.nn.make_with_state(model))))


def cnn_linen():
    def model(_, x):
        for width in (8, 16, 16, 16):
            x = nn.Conv(width, (3, 3))(x)
        x = x[:, :2, :2].reshape(1, -1)
        for width in (48, 48, 48, 10):
            x = nn.Dense(width)(x)
        return x

    return init_linen(model, IMAGE)


def cnn_haiku():
    def model(x):
        for width in (8, 16, 16, 16):
            x = hk.Conv2D(width, 3)(x)
        return hk.nets.MLP([48, 48, 48, 10])(x[:, :2, :2].reshape(1, -1))

    return init_haiku(model, IMAGE)


def cnn_equinox():
    relu = eqx.nn.Lambda(jax.nn.relu)
    convs = [eqx.nn.Conv2d(i, o, 3, key=KEY) for i, o in [(3, 8), (8, 16), (16, 16), (16, 16)]]
    linears = [linear(i, o) for i, o in [(64, 48), (48, 48), (48, 48), (48, 10)]]
    return eqx.nn.Sequential([each for layer in convs + linears for each in (layer, relu)])


def bert_linen():
    def model(_, tokens):
        x = nn.Embed(VOCAB, WIDTH, name="word")(tokens) + nn.Embed(LENGTH, WIDTH, name="position")(
            tokens
        )
        x = nn.LayerNorm()(x)
        for _ in range(DEPTH):
            x = linen("EncoderLayer", linen_block)()(x)
        return x

    return init_linen(model, TOKENS)


def bert_haiku():
    def model(tokens):
        x = hk.Embed(VOCAB, WIDTH)(tokens) + hk.Embed(LENGTH, WIDTH)(tokens)
        return haiku_blocks(hk.LayerNorm(-1, True, True)(x))

    return init_haiku(model, TOKENS)


def translator_nnx():
    def block(r, cross):
        names = ["attn", "cross_attn"][: 1 + cross]
        fields = {name: nnx_attention(r) for name in names}
        fields |= {f"{name}_ln": nnx.LayerNorm(WIDTH, rngs=r) for name in [*names, "mlp"]}
        return nnx_module(
            **fields, mlp=[nnx.Linear(WIDTH, HIDDEN, rngs=r), nnx.Linear(HIDDEN, WIDTH, rngs=r)]
        )

    def tower(r, cross):
        return nnx_module(
            blocks=nnx_stack(lambda r: block(r, cross)), ln_post=nnx.LayerNorm(WIDTH, rngs=r)
        )

    return init_nnx(lambda r: nnx_module(enc=tower(r, False), dec=tower(r, True)))


def translator_linen():
    def decoder_block(self, x):
        return linen_block(self, nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x)))

    def tower(name, block):
        def apply(_, x):
            for _ in range(DEPTH):
                x = linen(f"{name}Block", block)()(x)
            return nn.LayerNorm()(x)

        return linen(name, apply)()

    return init_linen(
        lambda _, x: tower("Decoder", decoder_block)(tower("Encoder", linen_block)(x)),
        jnp.zeros((1, 4, WIDTH)),
    )


def convnext_linen():
    def block(self, x):
        width = x.shape[-1]
        x = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
        x = nn.Dense(4 * width)(x)
        return nn.Dense(width)(x) * self.param("layer_scale", nn.initializers.ones, (width,))

    def model(_, x):
        x = nn.LayerNorm()(nn.Conv(8, (4, 4))(x))
        for stage, (width, depth) in enumerate(zip(STAGES, (2, 2, 3, 2))):
            if stage:
                x = nn.Conv(width, (2, 2))(nn.LayerNorm()(x))
            for _ in range(depth):
                x = linen("Block", block)()(x)
        return nn.Dense(10)(nn.LayerNorm()(x))

    return init_linen(model, IMAGE)
