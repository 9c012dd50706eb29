"""A theory of matrices with no value twice in a row, such as the indices of a top-k.

formalera analyze scatter.py --domain row_distinct.py --trust row_distinct
"""

import numpy as np

from formalera.extend import Theory, equal


class RowDistinct(Theory):
    def holds(self, contents, least, greatest):
        """The definition. Every witness must satisfy it."""
        return all(len(set(row)) == len(row) for row in contents.tolist())

    def pair(self, a, b):
        """Two elements at different indices lie in different rows, or differ."""
        return ~equal(a.indices[0], b.indices[0]) | ~equal(a.value, b.value)

    def possible(self, sizes, least, greatest, dtype):
        """The range must have enough values for a row, if there is one."""
        rows, columns = sizes
        return equal(rows, 0) | (columns <= greatest - least + 1)

    def draw(self, request):
        """Each row is consecutive values from a random start, going round the range."""
        (rows, columns), span = request.sizes, request.greatest - request.least + 1
        span = min(span, 1 << 62)
        starts = np.random.default_rng(request.seed).integers(span, size=(rows, 1))
        return request.least + (starts + np.arange(columns)) % span


ROW_DISTINCT = RowDistinct("row_distinct", rank=2)
