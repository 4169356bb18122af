"""`infer`: a draft from the evidence, the questions that it leaves, their answers, and rules."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from treekit._core.errors import tree_error
from treekit._core.names import fold_names
from treekit._core.paths import printable, show_value
from treekit.checkpoint.inference import scoring
from treekit.checkpoint.inference.doubts import ask
from treekit.checkpoint.inference.draft import Draft, Question
from treekit.checkpoint.inference.emit.choose import write_rules
from treekit.checkpoint.inference.models import Model, read_model
from treekit.checkpoint.inference.scoring import Score, Trials
from treekit.checkpoint.inference.values import draft_by_values
from treekit.checkpoint.model.collector import collector_paused
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.reading.load import load
from treekit.checkpoint.reading.sources import is_path
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.storage.url import StorageOptions

_MAX_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Doubt:
    """Something about a port that the evidence doesn't settle.

    Attributes:
        names: The target's tensors that may be wrong. It can be empty, where the doubt is about
            tensors that the rules drop.
        question: What is unsure, in a sentence or two.
        options: Possible answers. The rules follow the first.
    """

    names: list[str]
    question: str
    options: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Port:
    """The result of `infer`. Printed, it is a rule file with everything else as comments.

    Attributes:
        rules: The rules for `load` or `convert`.
        doubts: What is unsure. Every tensor that is only a guess is named by one of these.
        missing: The target's names that nothing in the source fills.
        unused: The source's names that the rules drop.
        score: The score of these rules, if `infer` was given a way to score them.
    """

    rules: Rules
    doubts: list[Doubt]
    missing: list[str]
    unused: list[str]
    score: float | None = None

    def __repr__(self) -> str:
        counts = f"doubts: {len(self.doubts)}, missing: {len(self.missing)}"
        return f"<Port with rules: {len(self.rules)}, {counts}, unused: {len(self.unused)}>"

    def __str__(self) -> str:
        comments = ["\n".join(f"# {printable(x)}".rstrip() for x in part) for part in self._notes()]
        return "\n\n".join([*comments, self.rules.to_toml().rstrip()])

    def _notes(self) -> Iterator[list[str]]:
        if self.score is not None:
            yield [f"Score: {self.score:.3g}"]
        for doubt in self.doubts:
            options = [f"{'or' if k else 'taken'}: {text}" for k, text in enumerate(doubt.options)]
            lines = _some(_folded(doubt.names), 2 * _MAX_SHOWN) + _some(options, _MAX_SHOWN)
            question = textwrap.wrap(f"Doubt: {doubt.question}", 98, break_long_words=False)
            yield question + _indented(lines)
        if self.missing:
            yield ["Missing from the source:", *_indented(_folded(self.missing))]
        if self.unused:
            yield ["Unused:", *_indented(_folded(self.unused))]


def _folded(names: Sequence[str]) -> list[str]:
    return [fold.label for fold in fold_names(list(names))]


def _some(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most} more"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


MAX_DOUBTS = 8


def infer(
    source: object,
    like: object,
    score: Score | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Port:
    """Work out the rules that load `source` into a model whose names and layouts differ.

    >>> theirs = {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)}
    >>> like = {"Dense_0": {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}}
    >>> port = tk.checkpoint.infer(theirs, like)
    >>> port
    <Port with rules: 2, doubts: 0, missing: 0, unused: 0>
    >>> tk.checkpoint.load(theirs, like, port.rules)["Dense_0"]["kernel"].shape
    (3, 4)

    The result has `rules`, `doubts`, `missing`, `unused` and `score`, and prints as a rule file.
    Wherever the rules are only a guess, a doubt names the tensors.

    Args:
        source: A checkpoint's path or URL, or a tree such as a PyTorch `state_dict`.
        like: The target: a tree, its `jax.eval_shape`, or a checkpoint's path. From shapes alone,
            no tensor is read. If it holds the source's own weights, their values decide.
        score: Settles doubts by the model's outputs. It takes a tree like `like`, filled from
            `source`, and returns a distance that is near 0 when the port is right. It is called
            at most 200 times.
        storage_options: Options for a URL's fsspec file system, such as credentials.
    """
    if score is not None and not callable(score):
        cause = f"score is {show_value(score)}, which is not a function."
        raise tree_error(None, cause, "Pass one that takes the model and returns a distance.")
    ours, theirs = read_model(source, storage_options), read_model(like, storage_options)
    if score is not None and len(ours.entries) < len(ours.tensors):
        raise tree_error(None, "the source has only shapes to score.", "Pass its real weights.")
    # The collector stays on while tensors are read or scored, so that none outlives its use.
    draft = draft_by_values(ours, theirs)
    with collector_paused():
        if draft is None:
            draft = Draft(ours.tensors, theirs.tensors)
            draft.pair_by_names()
        asked = ask.ask(draft)

    outcome = scoring.Outcome((0,) * len(asked), None, False, set())
    if score is not None:
        if is_path(like) or isinstance(like, Checkpoint):
            like = load(like, storage_options=storage_options)
        outcome = scoring.search(asked, Trials(draft, asked, ours, like, score))
    return _port(draft, asked, outcome, ours, theirs)


@collector_paused()
def _port(
    draft: Draft, asked: Sequence[Question], outcome: scoring.Outcome, ours: Model, theirs: Model
) -> Port:
    links = draft.links(draft.answered(asked, outcome.answers))
    filled, used = {link.target.name for link in links}, {link.source.name for link in links}
    doubts = [
        _doubt(question, answer)
        for number, (question, answer) in enumerate(zip(asked, outcome.answers))
        if number not in outcome.settled
    ]
    doubts += [_doubt(question, 0) for question in ask.about_dropped(draft, links, ours.ties)]
    if outcome.is_high and outcome.score is not None:
        doubts.insert(0, _high_score(outcome.score, [n for n in theirs.tensors if n in filled]))
    return Port(
        write_rules(links, list(ours.tensors)),
        _at_most(doubts),
        [n for n, tensor in theirs.tensors.items() if n not in filled and tensor.kind != "string"],
        [name for name in ours.tensors if name not in used],
        outcome.score,
    )


def _doubt(question: Question, answer: int) -> Doubt:
    options = [option.text for option in question.options]
    return Doubt(
        list(dict.fromkeys(question.names)), question.text, [options.pop(answer), *options]
    )


def _high_score(score: float, names: list[str]) -> Doubt:
    question = (
        f"The score stays high, at {score:.3g}: scrambling a matrix makes it little worse. Does "
        "the port need something that names and shapes don't show, such as a permutation or a "
        "scale, or do the two models compute differently?"
    )
    return Doubt(names, question, ["the best port that was tried"])


def _at_most(doubts: Sequence[Doubt]) -> list[Doubt]:
    """Joins doubts until they are few: first those that ask the same, then the last."""
    found = list(doubts)
    while len(found) > MAX_DOUBTS:
        asked = [doubt.question for doubt in found]
        repeats = [k for k, question in enumerate(asked) if question in asked[:k]]
        last = found.pop(repeats[-1] if repeats else -1)
        place = asked.index(last.question) if repeats else -1
        first = found[place]
        question = " ".join(dict.fromkeys([first.question, last.question]))
        options = [f"{first.options[0]}; {last.options[0]}", *first.options[1:], *last.options[1:]]
        found[place] = Doubt(list(dict.fromkeys(first.names + last.names)), question, options)
    return found
