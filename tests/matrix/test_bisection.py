import pytest

from harness.matrix.bisection import Boundary, carrier, first_change


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("pppfffff", Boundary("2", "3", [])),
        ("fffffffp", Boundary("6", "7", [])),
        ("pp??ffff", Boundary("1", "4", ["2", "3"])),
        ("?ppf???", Boundary("2", "3", [])),
        ("ppffpp", Boundary("1", "2", [])),
        ("pp?ppp", None),
        ("???p", None),
    ],
)
def test_the_first_change(verdicts, expected):
    releases = [str(number) for number in range(len(verdicts))]
    assert first_change(releases, lambda x: verdicts[int(x)].strip("?") or None) == expected


@pytest.mark.parametrize(
    ("new_runtime", "new_converter", "said"),
    [
        ("p", "f", "The converter carries"),
        ("f", "p", "The runtime carries"),
        ("p", None, "The converter carries"),
        ("p", "p", "It takes both"),
        ("f", "f", "each carry"),
        (None, None, "could not be told apart"),
    ],
)
def test_who_carries_the_change(new_runtime, new_converter, said):
    assert said in carrier("p", "f", new_runtime, new_converter)
