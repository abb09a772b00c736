"""What the engines are asked: rounds of prompts. A round of None empties the prefix cache."""

import random

from tiny_models import IMAGE, VOCABULARY

CROWD = 1024


def _drawing(least=3):
    generator = random.Random(0)
    return lambda count: [generator.randrange(least, VOCABULARY) for _ in range(count)]


def _short():
    tokens = _drawing()
    first = [tokens(length) for length in (5, 150, 33, 70)]
    return [first, [first[1][:140] + tokens(9), first[3] + tokens(20), tokens(1)]]


def _long():
    tokens = _drawing()
    first = [tokens(length) for length in (5, 150, 33, 1500, 70, 700, 2, 129, 257, 16)]
    hits = [first[1][:140] + tokens(9), first[3] + tokens(200), first[5][:600] + tokens(3)]
    return [first, [*hits, tokens(1), tokens(40) * 6]]


def _images():
    tokens = _drawing(least=9)
    first = [[*tokens(5), IMAGE, *tokens(2)], [*tokens(70), IMAGE, IMAGE], tokens(33)]
    return [first, [[*first[1][:71], *tokens(9)], [IMAGE]]]


def _repeated():
    """Two prompts: each alone, both after a prefix hit, and both in a crowd."""
    tokens = _drawing()
    long, short = tokens(1300), tokens(90)
    crowd = [tokens(7), long, tokens(300), long[:1100] + tokens(5), short, tokens(1), tokens(55)]
    return [[long], [short], [long, short], None, crowd]


def _crowd():
    tokens = _drawing()
    return [[tokens(2000 if index % 128 == 0 else 40) for index in range(CROWD)]]


def rounds(kind="short"):
    kinds = _short, _long, _images, _repeated, _crowd
    return {make.__name__.removeprefix("_"): make for make in kinds}[kind]()


def new_tokens(kind, index):
    """For a round's prompt `index`. Where requests end one by one, graphs of every size run."""
    return {"long": 8 + 5 * (index % 5), "repeated": 16, "crowd": 24}.get(kind, 6)
