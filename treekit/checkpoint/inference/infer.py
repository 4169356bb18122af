"""`infer`: a draft from the evidence, the questions that it leaves, their answers, and rules."""

from __future__ import annotations

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._core.progress import progress
from treekit.checkpoint._api import load
from treekit.checkpoint.inference import scoring
from treekit.checkpoint.inference.doubts.ask import ask
from treekit.checkpoint.inference.draft import Draft
from treekit.checkpoint.inference.models import read_model, with_hints
from treekit.checkpoint.inference.port import Findings, Port
from treekit.checkpoint.inference.scoring import Score, Trials
from treekit.checkpoint.inference.values import draft_by_values
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.reading.locate import is_path
from treekit.checkpoint.rules.rules import RulesLike, as_rules
from treekit.checkpoint.storage.stores import check_options
from treekit.checkpoint.storage.url import StorageOptions


def infer(
    source: object,
    like: object,
    score: Score | None = None,
    *,
    rules: RulesLike = None,
    storage_options: StorageOptions = None,
) -> Port:
    """Work out the rules that load `source` into a model whose names and layouts differ.

    >>> source = {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)}
    >>> like = {"Dense_0": {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}}
    >>> port = tk.checkpoint.infer(source, like)
    >>> port
    <Port with rules: 2, doubts: 0, missing: 0, unused: 0>
    >>> tk.checkpoint.load(source, like, port.rules)["Dense_0"]["kernel"].shape
    (3, 4)

    The result has `rules`, `doubts`, `missing`, `unused` and `score`, and prints as a rule file.
    Wherever the rules are only a guess, a doubt names the tensors, and the rules don't load until
    `port.answer` has had an option for each doubt.

    Args:
        source: A checkpoint's path or URL, or a tree such as a PyTorch `state_dict`.
        like: The target: a tree, its `jax.eval_shape`, or a checkpoint's path. From shapes alone,
            no tensor is read. If it holds the source's own weights, their values decide.
        score: Settles doubts by the model's outputs. It takes a tree like `like`, filled from
            `source`, and returns a distance that is near 0 when the port is right. It is called
            at most 200 times.
        rules: What you know already. These rules stand, and the rest is inferred from what they
            make. They may give tensors the target's names, rename whole modules, or drop.
        storage_options: Options for a URL's fsspec file system, such as credentials.
    """
    if score is not None and not callable(score):
        cause = f"score is {show_value(score)}, which is not a function."
        raise tree_error(None, cause, "Pass one that takes the model and returns a distance.")
    known = as_rules(rules)
    check_options(storage_options, source, like)
    weights, target = read_model(source, storage_options), read_model(like, storage_options)
    if score is not None and len(weights.entries) < len(weights.tensors):
        raise tree_error(None, "the source has only shapes to score.", "Pass its real weights.")
    with progress("Pairing tensors", None, of_bytes=False):
        hints, weights, target, placed = with_hints(weights, target, known)
        draft = draft_by_values(weights.without(hints.given), target.without(hints.placed))
        if draft is None:
            draft = Draft(weights.tensors, target.tensors, given=hints.given, renamed=hints.renamed)
            draft.pair_by_names()
        findings = Findings(draft, ask(draft, hints), hints, weights.ties)
        if score is None:
            return findings.port(scoring.Outcome((0,) * len(findings.questions)))
    if is_path(like) or isinstance(like, Checkpoint):
        like = load(like, storage_options=storage_options)
    with progress("Scoring ports", scoring.BUDGET, of_bytes=False) as advance:
        trials = Trials(draft, findings.links, weights.entries, placed, like, score, advance)
        return findings.port(scoring.search(findings.questions, trials))
