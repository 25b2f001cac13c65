import csv
import json
import subprocess
import sys
from math import gcd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kronfit.errors import InputError
from kronfit.matrix.theory.plan import plan
from kronfit.matrix.theory.thresholds import generic_verdict, sample_size


@pytest.mark.parametrize("table", ["thresholds.csv", "tensor_thresholds.csv"])
def test_reference_tables(shared, table):
    with open(shared / "reference" / table) as file:
        _, *rows = csv.reader(file)
    assert len(rows) > 800
    for *shape, n, verdict in rows:
        assert generic_verdict(map(int, shape), int(n), mean="zero") == verdict, (shape, n)


def test_matrices_follow_the_quadratic_form():
    for m1 in [*range(3, 70), 99_999]:
        for m2 in range(max(1, m1 - 70), m1 + 1):
            for n in (1, 2, 3, 4):
                q, d = m1**2 + m2**2 - n * m1 * m2, gcd(m1, m2)
                edge = "unique" if d == 1 else "nonunique"
                expected = "unique" if q < 0 else edge if q in (0, d * d) else "unbounded"
                assert generic_verdict((m1, m2), n, "zero") == expected, (m1, m2, n)


def test_long_castling_chains_of_tensors_agree_with_single_steps():
    for m1 in range(9, 60):
        for m2 in range(m1 // 2 + 1, m1):
            castled = (2 * m2 - m1, 2, m2)
            assert generic_verdict((m1, 2, m2), 1, "zero") == generic_verdict(castled, 1, "zero")


@pytest.mark.parametrize(
    ("shape", "mean", "expected"),
    [
        ((64, 256), "free", (5, 5, 6)),
        ((64, 256), "zero", (4, 4, 5)),
        ((7, 7), 3, (4, 4, 6)),
        ((2, 2), "zero", (1, 1, 3)),
        ((9, 1), "free", (10, 10, 10)),
        ((30, 30, 6), "zero", (1, 1, 1)),
    ],
)
def test_sample_size(shape, mean, expected):
    assert sample_size(shape, mean) == expected


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 5))
def test_plan_lists_exactly_the_lengths_that_work(shape, n):
    for k, lengths in enumerate(plan(shape, n).lengths):
        verdicts = {m: generic_verdict([*shape[:k], m, *shape[k + 1 :]], n) for m in range(1, 340)}
        unique = [m for a, b in lengths.unique for m in range(a, b + 1)]
        exists = [m for a, b in lengths.exists for m in range(a, b + 1)]
        assert unique == [m for m, v in verdicts.items() if v == "unique"]
        assert exists == [m for m, v in verdicts.items() if v != "unbounded"]


def test_plan_shows_that_lengths_are_not_monotone_and_steps_can_mislead():
    result = plan((7, 4), n=2, mean="zero")
    assert "number of rows for any maximum:  2 to 6, 8" in str(result)
    assert "With n = 2, every flip-flop step is defined although no MLE exists" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["verdict"] == "unbounded"


@pytest.mark.parametrize(
    "arguments",
    [((0, 3), 2), ((2.5, 3), 2), (5, 2), ((2, 3), 0), ((2, 3), 2, "row"), ((10**7, 2), 2)],
)
def test_bad_input(arguments):
    with pytest.raises(InputError):
        plan(*arguments)


def test_plan_loads_no_heavy_library():
    code = "import sys, kronfit.matrix.theory.plan\n"
    code += "sys.exit(bool({'scipy', 'pandas'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
