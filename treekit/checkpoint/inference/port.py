"""What `infer` returns: rules and doubts, their form as a rule file, and answering the doubts."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from treekit._core.errors import tree_error
from treekit._core.numbered import fold_names
from treekit._core.paths import printable, show_value
from treekit.checkpoint.inference.doubts import ask
from treekit.checkpoint.inference.draft import Choices, Draft, Option, Question, SlicePair
from treekit.checkpoint.inference.emit.choose import write_rules
from treekit.checkpoint.inference.layouts import TARGET
from treekit.checkpoint.inference.models import Hints
from treekit.checkpoint.inference.scoring import Answers, Outcome
from treekit.checkpoint.rules.rules import Rules, doubt_toml, in_doubt, passes_of, passes_toml

_MAX_DOUBTS = 8
_MAX_SHOWN = 6
_TAKE_ONE = "Take one of them, write what it settles as rules, and infer again with rules=."
# What an option of a doubt changes: the number of a question, and the answer to it.
_Change = tuple[int, int]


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
        rules: The rules for `load` or `convert`, which refuse them while there are doubts.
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
    _with_options: Callable[[list[tuple[int, int]]], Port] | None = dataclasses.field(
        default=None, compare=False
    )

    def answer(self, options: Iterable[int | Sequence[int]]) -> Port:
        """The port with no doubt open. `options` has an index into each doubt's `options`.

        >>> source = {"a.weight": np.ones((4, 3)), "b.weight": np.zeros((4, 3))}
        >>> like = {"x.kernel": jnp.zeros((3, 4)), "y.kernel": jnp.zeros((3, 4))}
        >>> port = tk.checkpoint.infer(source, like)
        >>> port.doubts[0].options
        ['a -> x, b -> y', 'b -> x, a -> y']
        >>> port.answer([1])
        <Port with rules: 2, doubts: 0, missing: 0, unused: 0>

        Past eight, several questions share a doubt. A tuple takes more than one of its options.
        """
        given = list(options) if isinstance(options, Iterable) else None
        if given is None or len(given) != len(self.doubts):
            cause = f"the answer is {show_value(options)}, and the doubts are {len(self.doubts)}."
            raise tree_error(None, cause, f"Give an option for each, as {[0] * len(self.doubts)}.")
        taken = [
            (number, _checked(option, number, doubt))
            for number, (each, doubt) in enumerate(zip(given, self.doubts))
            for option in (each if isinstance(each, list | tuple) else [each])
        ]
        if self._with_options and (changed := [each for each in taken if each[1]]):
            return self._with_options(changed)
        rules = in_doubt(self.rules, ())
        return dataclasses.replace(self, rules=rules, doubts=[], _with_options=None)

    def __repr__(self) -> str:
        counts = f"doubts: {len(self.doubts)}, missing: {len(self.missing)}"
        return f"<Port with rules: {len(self.rules)}, {counts}, unused: {len(self.unused)}>"

    def __str__(self) -> str:
        return "\n".join([*self._notes(), passes_toml(passes_of(self.rules)).rstrip()])

    def _notes(self) -> Iterator[str]:
        if self.score is not None:
            yield _comment(f"Score: {self.score:.3g}")
        for number, doubt in enumerate(self.doubts, 1):
            options = [f"{k}{' (taken)' * (not k)}: {text}" for k, text in enumerate(doubt.options)]
            lines = _some(_folded(doubt.names), 2 * _MAX_SHOWN) + _some(options, _MAX_SHOWN)
            yield _comment(f"Doubt: {doubt.question}", lines) + doubt_toml(number, _summary(doubt))
        if self.missing:
            yield _comment("Missing from the source:", _folded(self.missing))
        if self.unused:
            yield _comment("Unused:", _folded(self.unused))


def _checked(option: object, number: int, doubt: Doubt) -> int:
    if isinstance(option, numbers.Integral) and 0 <= int(option) < len(doubt.options):
        return int(option)
    cause = f"doubt {number + 1} has no option {show_value(option)}. {doubt.question}"
    raise tree_error(None, cause, f"Take a number from 0 to {len(doubt.options) - 1}.")


def _summary(doubt: Doubt) -> str:
    more = f" and {len(doubt.names) - 1:,} more" if doubt.names[1:] else ""
    names = f"{doubt.names[0]}{more}: " if doubt.names else ""
    return printable(names + doubt.question[: doubt.question.find("?") + 1 or None])


def _comment(heading: str, details: Sequence[str] = ()) -> str:
    lines = textwrap.wrap(heading, 98, break_long_words=False) + [f"  {x}" for x in details]
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def _folded(names: Sequence[str]) -> list[str]:
    return [fold.label for fold in fold_names(list(names))]


def _some(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most} more"]


class Findings(NamedTuple):
    """All that it takes to write the rules for any answers. It holds no tensor."""

    draft: Draft
    questions: list[Question]
    hints: Hints
    ties: list[list[str]]  # The source's names that are one array.

    def port(self, outcome: Outcome) -> Port:
        """With a doubt for each question that `outcome` leaves open."""
        links = self.links(outcome.answers)
        port, taken = self._sure_port(links), (link.source for link in links)
        questions = [*self.questions, *ask.about_dropped(self.draft, taken, self.ties, self.hints)]
        answers = outcome.answers + (0,) * (len(questions) - len(self.questions))
        numbers = [number for number in range(len(questions)) if number not in outcome.settled]
        if outcome.is_high and outcome.score is not None:
            missing = set(port.missing)
            filled = [name for name in self.draft.tensors[TARGET] if name not in missing]
            numbers.insert(0, len(questions))
            questions, answers = [*questions, _high_score(outcome.score, filled)], (*answers, 0)
        found = _at_most([_doubt(questions[number], number, answers[number]) for number in numbers])
        doubts, changes = [doubt for doubt, _ in found], [changes for _, changes in found]
        rules = in_doubt(port.rules, [_summary(doubt) for doubt in doubts])
        others = functools.partial(self._changed, outcome.answers, changes) if doubts else None
        return Port(rules, doubts, port.missing, port.unused, outcome.score, others)

    def links(self, answers: Answers) -> list[SlicePair]:
        choices = self.draft.answered(self.questions, answers)
        return self.hints.still_needed(self.draft.links(choices))

    def _sure_port(self, links: list[SlicePair]) -> Port:
        draft, hints = self.draft, self.hints
        filled = {link.target.name for link in links} | hints.placed.keys()
        wanted = [name for name, each in draft.tensors[TARGET].items() if each.kind != "string"]
        rules = hints.rules.then(write_rules(links + hints.links, list(hints.origins)))
        missing = [name for name in wanted if name not in filled]
        return Port(rules, [], missing, hints.unused(links))

    def _changed(
        self, before: Answers, offered: list[list[_Change]], options: Sequence[tuple[int, int]]
    ) -> Port:
        """With these options of these doubts. `offered` has the change that each option makes."""
        changes = {offered[doubt][option] for doubt, option in options}
        chosen, draft = dict(changes), self.draft
        answers = tuple(chosen.get(number, old) for number, old in enumerate(before))

        def copies(answers: Answers) -> int:
            partners = draft.answered(self.questions, answers).partners
            uses = collections.Counter(s for t, s in partners.items() if s and t not in draft.ties)
            return uses.total() - len(uses)

        if len(chosen) < len(changes) or copies(answers) > copies(before):
            listed = " and ".join(f"option {k} of doubt {doubt + 1}" for doubt, k in options)
            raise tree_error(None, f"these answers contradict each other: {listed}.", _TAKE_ONE)
        return self._sure_port(self.links(answers))


def _doubt(question: Question, number: int, answer: int) -> tuple[Doubt, list[_Change]]:
    order = [answer, *(k for k in range(len(question.options)) if k != answer)]
    options = [question.options[k].text for k in order]
    doubt = Doubt(list(dict.fromkeys(question.names)), question.text, options)
    return doubt, [(number, k) for k in order]


def _high_score(score: float, names: list[str]) -> Question:
    text = (
        f"The score stays high, at {score:.3g}: scrambling a matrix makes it little worse. Does "
        "the port need something that names and shapes don't show, such as a permutation or a "
        "scale, or do the two models compute differently? To see where they part, print "
        "tk.diff_runs(tk.record(theirs, x), tk.record(ours, params, x)): see docs/name-the-line.md."
    )
    return Question(text, names, [Option("the best port that was tried", Choices())])


def _at_most(found: list[tuple[Doubt, list[_Change]]]) -> list[tuple[Doubt, list[_Change]]]:
    """Joins doubts until they are few: first those that ask the same, then the last."""
    while len(found) > _MAX_DOUBTS:
        asked = [doubt.question for doubt, _ in found]
        repeats = [k for k, question in enumerate(asked) if question in asked[:k]]
        last, more = found.pop(repeats[-1] if repeats else -1)
        place = asked.index(last.question) if repeats else -1
        first, changes = found[place]
        question = " ".join(dict.fromkeys([first.question, last.question]))
        options = [f"{first.options[0]}; {last.options[0]}", *first.options[1:], *last.options[1:]]
        names = list(dict.fromkeys(first.names + last.names))
        found[place] = Doubt(names, question, options), changes + more[1:]
    return found
