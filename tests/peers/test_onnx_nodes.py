"""The `onnx` package's node tests, and what the manual says of them."""

import re
import warnings

import onnx
import pytest

from locograd.onnx._support import UnsupportedModelError
from tests.onnx.node_cases import PAGE, all_cases, check

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

CLAIM = re.search(r"onnx ([\d.]+), ([\d,]+) of the ([\d,]+) node tests pass", PAGE)
EXCEPTIONS = dict(re.findall(r"^\| `(test_\S+)` \| (\d+) \|", PAGE, re.MULTILINE))


def excepted(name):
    return [pattern for pattern in EXCEPTIONS if re.fullmatch(pattern.replace("*", ".*"), name)]


def outcomes(cases, path, how):
    """The names of the cases that pass, and the errors of those that load and fail."""
    passed, failed = [], {}
    for case in cases:
        try:
            check(case, path, how)
        except UnsupportedModelError:
            continue
        except Exception as error:
            failed[case.name] = error
        else:
            passed.append(case.name)
    unexplained = {name: error for name, error in failed.items() if not excepted(name)}
    if onnx.__version__ == CLAIM[1]:
        assert unexplained == {}
    elif unexplained:  # another release adds cases, and corrects old ones
        assert len(unexplained) < 0.05 * len(passed), unexplained
        warnings.warn(f"these node tests of onnx {onnx.__version__} fail: {sorted(unexplained)}", stacklevel=1)
    return passed, failed


def test_every_case_of_the_supported_operators_passes_but_for_the_manuals_exceptions(tmp_path):
    passed, failed = outcomes(all_cases(), tmp_path / "case.onnx", "whole")
    assert len(passed) > 0.6 * len(all_cases())
    if onnx.__version__ == CLAIM[1]:
        assert (f"{len(passed):,}", f"{len(all_cases()):,}") == (CLAIM[2], CLAIM[3])
        assert {pattern: str(sum(pattern in excepted(name) for name in failed)) for pattern in EXCEPTIONS} == EXCEPTIONS


@pytest.mark.parametrize("how", ["cut", "constant"])
def test_operators_give_the_same_for_cut_inputs_and_for_those_that_the_client_folds(how, tmp_path):
    sample = [case for case in all_cases() if "expanded" not in case.name][how == "cut" :: 5]
    assert len(outcomes(sample, tmp_path / "case.onnx", how)[0]) > 100
