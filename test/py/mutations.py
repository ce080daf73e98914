"""Seeded damage to text, bytes and JSON, for the fuzz tests."""

import re

NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 7, 64, 4096, 2**31, 2**56, 2**62, 2**63 - 1, 2**64, 10**400]
_TOKEN = re.compile(r"\d+|[A-Za-z_]+|\s+|.", re.DOTALL)
_ODD_TEXT = ["", " ", "\0", "\n", "-", "é", "\u0663", '""', "[", "]", "(", ")", "/", ",", "*", "?", "nan", "1e9", "0.5"]


def mutated_text(random, text):
    """Mostly swaps a token for another of its kind, so that the result gets past the parser."""
    tokens = _TOKEN.findall(text)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at, choice = random.randrange(len(tokens)), random.random()
        if choice < 0.7:
            is_kind = random.choice([str.isdigit, str.isidentifier])
            if places := [place for place, token in enumerate(tokens) if is_kind(token)]:
                others = NUMBERS if is_kind is str.isdigit else [tokens[place] for place in places]
                old, new = tokens[at := random.choice(places)], str(random.choice(others))
                # Everywhere at once, a new size or name often still fits its other uses.
                tokens = [new if x == old else x for x in tokens] if choice < 0.25 else tokens
                tokens[at] = new
        elif choice < 0.85:
            tokens[at] = random.choice(_ODD_TEXT)
        elif choice < 0.9:
            tokens[at] *= random.choice([2, 9, 100, 5000])
        else:
            start = random.randrange(len(tokens))
            tokens[at : at + random.randrange(8)] = tokens[start : start + random.randint(1, 8)]
    return "".join(tokens)


def mutated_bytes(random, data):
    at = random.randrange(len(data))
    if random.random() < 0.15:
        return data[:at]
    return data[:at] + random.randbytes(random.randint(1, 2)) + data[at + random.randint(1, 2) :]


def mutate_json(random, document):
    """In place. Each field is as likely as any other, however often it occurs."""
    by_field = {}

    def collect(value, path):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            field = (*path, key if isinstance(key, str) else min(key, 2))
            by_field.setdefault(field, []).append((value, key))
            if isinstance(child, dict | list):
                collect(child, field)

    collect(document, ())
    parent, key = random.choice(random.choice(list(by_field.values())))
    value, choice = parent[key], random.random()
    if choice < 0.12:
        del parent[key]
    elif choice < 0.25 or not value:
        parent[key] = random.choice([None, True, -1, 1, 1e308, "", "x", [], [[]], [0], {}])
    elif isinstance(value, str):
        parent[key] = mutated_text(random, value)
    elif isinstance(value, list):
        parent[key] = random.choice([[], value[::-1], value[1:], value * 2, value[:1] * 100])
    else:
        parent[key] = random.choice(NUMBERS)
