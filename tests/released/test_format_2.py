"""What was stored in format 2, as `store_format_2.py` recorded it, gives the same answers today."""

import gzip
import pickle
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from released.store_format_2 import QUESTIONS
from released.test_release import JUMPING, SECANT

import esteq

STORED = pickle.loads(gzip.decompress(Path(__file__).with_name("format-2.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", STORED)
def test_a_result_opens_and_revives(name):
    stored, answers = STORED[name]
    assert str(pickle.loads(stored))
    for question, answer in answers.items():
        try:
            found = QUESTIONS[question](pickle.loads(pickle.dumps(pickle.loads(stored))))
        except esteq.InputError as error:
            assert sys.version_info[:2] != (3, 11) and "stored as bytecode" in str(error)
            continue
        assert_allclose(found, answer, SECANT if name in JUMPING else 1e-6, 1e-12, err_msg=question)
