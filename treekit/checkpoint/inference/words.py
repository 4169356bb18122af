"""What the words in a name mean. This is the field's vocabulary, not any one model's."""

from __future__ import annotations

import functools
import re

Words = frozenset[str]

# Rewritten in this order, in one segment whose words have spaces between them.
_PHRASES = {
    r"(?<=[a-z]{3})(block|layer|proj)s?\b": "",
    r"multi ?head (dot product )?|self ?(?=att)": "",
    r"\b(attention|attentions|att|mha|msa|mhsa|sa)\b": "attn",
    r"\b(enc ?dec|encoder( decoder)?|cross|src|x) ?(attn|attention)\b": "cross attn",
    r"\bfeed ?forward\b|\bdense relu dense\b|\bchannel mix\w*": "mlp",
    r"\b(post|after) (attn|mlp)\b|\b(attn|mlp) post\b": r"post\2\3",
    r"\bquery key value\b|\bc attn\b|\bin proj\b|\bw?qkv\b": "qkv",
    r"\bgate up\b": "gateup",
    r"\bkey value\b|\bwkv\b": "kv",
    r"\bembed\w* out\b|\boutput embed\w*": "head",
    r"\btoken type\b": "type",
    r"\b(cls|class) (token|embedding)\b": "cls",
    r"\bh to h\b": "",
    r"^(?!in$)([ih])([ifgorzn])$": r"\1h gate_\2",  # A recurrent cell's, such as Flax's `hf`.
}
_SYNONYMS = {
    "q": "query queries wq",
    "k": "key keys wk",
    "v": "value values wv",
    "out": "o wo output outputs",
    "in": "wi input inputs",
    "mlp": "ffn ff ffw intermediate",
    "gate": "gating",
    "up": "ups",
    "down": "downs",
    "expand": "expansion",
    "embed": "embedding embeddings emb embd embeds embedder",
    "token": "tokens tok word words vocab",
    "embed token": "wte",
    "pos": "position positions positional",
    "embed pos": "wpe posembed",
    "type": "segment segments",
    "encoder": "enc encoders",
    "decoder": "dec decoders",
    "head": "classifier logits unembed readout lm heads",
    "shortcut": "downsample skip",
    "stem": "init initial",
    "pre": "before",
    "relative": "rel",
    "post": "after",
    "final": "f last",
    "expert": "experts",
    "vision": "visual image img",
    "depthwise": "dw dwconv",
    "transpose": "transposed deconv tconv convt upconv upsample",
    "patch": "patches",
}
_MEANINGS = {word: meaning for meaning, words in _SYNONYMS.items() for word in words.split()}
_NORMS = re.compile(r"(layer|batch|group|rms|lay?r)?norm(alization)?|[lbg]n")
# These say what kind of layer it is, which the shapes say better.
_FILLERS = re.compile(
    rf"{_NORMS.pattern}|layers?|blocks?|stages?|group|model|module|net(work)?|transformer|self"
    "|dense|general|lin(ear)?|fc|proj(ection)?|conv(olution)?|batch|rms|to|[cdhw]"
)
_REPEATS = re.compile(r"(^|(^|_)h|layer|block|blk|stage|level|expert|head|net|list)s?[_-]?#$")
# Where in a model, or in a block, a layer usually comes. 5 is the middle.
_RANKS = {
    "q": 2.0, "qkv": 2.0, "k": 2.2, "kv": 2.2, "v": 2.4, "token": 0.0, "pos": 0.2, "type": 0.4,
    "embed": 0.1, "patch": 0.1, "stem": 0.1, "cross": 4.0, "postattn": 3.4, "attn": 3.0,
    "gate": 4.6, "gateup": 4.6, "up": 4.8, "expand": 4.8,
    "reduce": 7.0, "down": 7.0, "postmlp": 6.4, "mlp": 6.0,
    "shortcut": 8.0, "final": 8.2, "pooler": 8.8, "head": 9.0, "out": 7.0, "encoder": 3.0,
    "decoder": 6.0, "in": 1.0, "pre": 1.0, "post": 7.5,
}  # fmt: skip
MIDDLE = 5.0

# One model's first norm is another's `input_norm`, `pre_norm` or even `output.LayerNorm`.
PLACES = frozenset({"in", "out", "pre", "post", "final"})
_FUSED = {"qkv": ("q", "k", "v"), "kv": ("k", "v"), "qk": ("q", "k"), "gateup": ("gate", "up")}
RECURRENT = frozenset({"lstm", "gru", "ih", "hh"})
TABLES = frozenset({"embed", "token", "pos", "type", "cls", "shared", "table"})

# A tensor's part in its layer, by the last word of its name.
ROLES = {
    **dict.fromkeys(("weight", "weights", "kernel", "w", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("scale", "gamma", "g"), "weight"),
    **dict.fromkeys(("bias", "b", "offset", "beta"), "bias"),
    **dict.fromkeys(("mean", "running_mean", "moving_mean"), "mean"),
    **dict.fromkeys(("var", "running_var", "moving_var", "moving_variance", "variance"), "var"),
}
# Tensors that a model computes for itself.
BUFFER = re.compile(
    r"(^|[._])(inv_freq|freqs(_cis|_cos|_sin)?|(cos|sin)(_cached?)?|masked_bias|mask|tril)$"
    r"|_ema\.(hidden|counter)$|(^|\.)rngs\."
)


@functools.lru_cache(maxsize=8192)
def _spelled(segment: str) -> tuple[str, ...]:
    segment = re.sub(r"(?<![a-z])v[0-9]|V[0-9]", " ", segment)  # A version is no value.
    text = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", segment)).lower()
    for phrase, meaning in _PHRASES.items():
        text = re.sub(phrase, meaning, text)
    return tuple(each for word in text.split() for each in _MEANINGS.get(word, word).split())


@functools.lru_cache(maxsize=8192)
def words(*segments: str) -> Words:
    """The telling words of these segments, each in one spelling."""
    spelled = (word for segment in segments for word in _spelled(segment))
    return frozenset(word for word in spelled if not _FILLERS.fullmatch(word))


def fused_parts(own_words: Words) -> tuple[str, ...]:
    """What a layer's name says is fused in it, such as q, k and v."""
    fused = own_words.intersection(_FUSED)
    return max(map(_FUSED.__getitem__, fused)) if fused else ()


@functools.lru_cache(maxsize=8192)
def names_a_norm(segment: str) -> bool:
    return any(map(_NORMS.fullmatch, _spelled(segment)))


def counts_repeats(segment: str) -> bool:
    """Whether its number, written as `#`, is a place in a list, as in `layers_#` but not `fc#`."""
    return bool(_REPEATS.search(segment.lower()))


@functools.lru_cache(maxsize=8192)
def has_a_place(segment: str) -> bool:
    """Whether it says where in an encoder or a decoder it comes."""
    return bool(words(segment) & _RANKS.keys() - {"encoder", "decoder"})


@functools.lru_cache(maxsize=8192)
def rank(segment: str) -> float:
    found = words(segment)
    place = next((place for word, place in _RANKS.items() if word in found), MIDDLE)
    return place - 0.1 * ("self" in segment.lower()) + 0.2 * (("post" in found) - ("pre" in found))
