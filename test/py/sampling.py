"""Which cases of a test with several parameters `make test` runs. `make long` runs the others."""

from collections import defaultdict


def left_out(items):
    """Of each test that is marked `sampled`, all but a few combinations in which each value occurs at least once."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            values = frozenset((name, repr(item.callspec.params[name])) for name in marker.args)
            tests[item.path, item.originalname][values].append(item)
    for combinations in tests.values():
        taken = dict.fromkeys(set().union(*combinations), 0)
        while not all(taken.values()):
            # The one with the least used values. Of equal ones the last, since the plainest values come first.
            best = min(reversed(combinations), key=lambda values: sorted(taken[value] for value in values))
            taken |= {value: taken[value] + 1 for value in best}
            del combinations[best]
        yield from (item for rest in combinations.values() for item in rest)
