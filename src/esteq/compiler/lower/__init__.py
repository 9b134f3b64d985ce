"""From a record of all the rows to a program for one block of them.

`analysis` is the way in. It calls on:

- `lowering`, which rewrites the record for a block, and `terms`, which finds products written term by term;
- `factoring`, for the sums over a block and their Jacobian, and `row_slopes`, for the derivatives of single rows;
- `affine`, `continuity` and `poles`, which prove what the solver may assume.

`program` turns the resulting nodes into calls, and `vectorise` makes those serve many resamples at once.
"""
