import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq

SCHOOLS = {"type": list("EHEEMH"), "w": [1, 2, 3, 4, 5, 6]}


def test_a_category_gives_the_count_of_each_level():
    terms = np.array(SCHOOLS["w"])[:, None] * (np.array(SCHOOLS["type"])[:, None] == list("EHM"))
    for counts in esteq.total("type", SCHOOLS, weights="w"), esteq.total(1, SCHOOLS, weights="w", by="type"):
        assert counts.names == ("type = E", "type = H", "type = M")
        assert_allclose(counts.params, [8, 8, 5])
        assert_allclose(counts.cov, 6 * np.cov(terms.T))


def test_a_missing_category_is_refused():
    with pytest.raises(esteq.InputError, match="missing"):
        esteq.total("type", SCHOOLS | {"type": [*"EHEEM", None]}, weights="w")
