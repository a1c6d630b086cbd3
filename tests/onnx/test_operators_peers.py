"""The `onnx` package's node tests, and what the manual says of them."""

import re
import warnings
from collections import defaultdict
from itertools import islice

import numpy as np
import onnx
import pytest

import locograd as lg
from locograd.onnx._operators import OPERATORS
from locograd.onnx._support import UnsupportedModelError
from tests.onnx.node_cases import PAGE, all_cases, check, data_of, model_of

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

CLAIM = re.search(r"onnx ([\d.]+), ([\d,]+) of the ([\d,]+) node tests pass", PAGE)
EXCEPTIONS = dict(re.findall(r"^\| `(test_\S+)` \| (\d+) \|", PAGE, re.MULTILINE))


def excepted(name):
    return [pattern for pattern in EXCEPTIONS if re.fullmatch(pattern.replace("*", ".*"), name)]


def passes(case, path, how):
    """False if it is not supported. A wrong result raises, but for another release of onnx than the manual's."""
    try:
        check(case, path, how)
    except Exception as error:
        if onnx.__version__ == CLAIM[1] and not isinstance(error, UnsupportedModelError):
            raise
        return False
    return True


def outcomes(cases, path):
    """The names of the cases that pass, and the errors of those that load and fail."""
    passed, failed = [], {}
    for case in cases:
        try:
            check(case, path)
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
    passed, failed = outcomes(all_cases(), tmp_path / "case.onnx")
    assert len(passed) > 0.6 * len(all_cases())
    if onnx.__version__ == CLAIM[1]:
        assert (f"{len(passed):,}", f"{len(all_cases()):,}") == (CLAIM[2], CLAIM[3])
        assert {pattern: str(sum(pattern in excepted(name) for name in failed)) for pattern in EXCEPTIONS} == EXCEPTIONS


def test_the_manuals_exceptions_differ_only_in_their_draws_or_agree_with_onnxruntime(tmp_path):
    import onnxruntime

    cases, path = [case for case in all_cases() if excepted(case.name)], tmp_path / "case.onnx"
    assert cases
    for case in cases:
        onnx.save(model_of(case), path)
        (inputs, expected), module = data_of(case, model_of(case).graph), lg.onnx.load(path)
        results = module(*inputs)
        results = [x.compute() for x in (results if isinstance(results, tuple) else [results])]
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
        if "averagepool" in case.name:
            (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x": inputs[0]})
            np.testing.assert_allclose(results[0], theirs, rtol=case.rtol, atol=case.atol)
        elif "dropout" in case.name:
            kept = results[1] if len(results) > 1 else results[0] != 0
            np.testing.assert_allclose(results[0], kept * inputs[0] / (1 - inputs[1]), rtol=case.rtol)
            assert abs(kept.mean() - (1 - inputs[1])) < 0.3
        else:
            assert np.isin(results[0], [0, 1]).all()


@pytest.mark.parametrize("how", ["chunked", "constant"])
def test_operators_give_the_same_for_chunked_inputs_and_for_those_that_the_client_folds(how, tmp_path):
    """Of the cases that use the same operators, it stops at the second that passes."""
    families = defaultdict(list)
    for case in all_cases():
        if "expanded" not in case.name and not excepted(case.name):
            families[frozenset(node.op_type for node in model_of(case).graph.node)].append(case)
    covered = set()
    for kinds, cases in families.items():
        if kinds <= OPERATORS.keys():
            passing = (case for case in reversed(cases) if passes(case, tmp_path / "case.onnx", how))
            covered.update(kinds if list(islice(passing, 2)) else ())
    if onnx.__version__ == CLAIM[1]:
        assert covered == set().union(*(kinds for kinds in families if kinds <= OPERATORS.keys()))
    assert len(covered) > 0.9 * len(OPERATORS)
