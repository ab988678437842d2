"""Every operator's own cases, as `onnx-rewrite selftest` runs them."""

import pytest

from rewriter.report.catalogue import select_operators
from rewriter.selftest import cases_of, run_case

OPERATORS = select_operators()


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        pytest.param(operator, case, id=f"{operator.name}-{index}")
        for operator in OPERATORS
        for index, case in enumerate(cases_of(operator))
    ],
)
def test_case(operator, case):
    trial = run_case(operator, case, catch=False)
    if trial.skipped:
        pytest.skip(trial.skipped)
    assert not trial.fault, f"{trial.description}: {trial.fault}"


def test_names_are_unique():
    names = [operator.name for operator in OPERATORS]
    assert sorted(set(names)) == sorted(names)


def test_every_operator_has_a_formula_and_a_case_that_it_rewrites():
    lacking = [
        operator.name
        for operator in OPERATORS
        if not operator.formula or all(case.declined_for for case in operator.generate())
    ]
    assert not lacking
