"""Vectors of any length, and the algebra of their products.

A matrix expression is a sum of words, each a scalar times a product of matrices. For calculus and
moments it is rewritten as its own (i, j) entry, in which everything commutes: `Entry(X)` is Xᵢ,
`Entry(X.T)` is Xⱼ and `Entry(Q)` is Qᵢⱼ.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import reduce
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.core.kind import NumberKind
from sympy.printing.precedence import PRECEDENCE

from esteq.errors import InputError

Word = tuple[sp.MatrixExpr, ...]
Terms = dict[Word, sp.Expr]
Size = tuple[sp.Expr, sp.Expr]


class Vector(sp.MatrixSymbol):
    """A column whose product with a row is a scalar, so that `y - X.T @ beta` means what it says."""

    _op_priority = 12.0

    def _eval_transpose(self) -> Row:
        return Row(self)

    def __rmatmul__(self, other: Any) -> Any:
        return product(other, self)

    def __matmul__(self, other: Any) -> Any:
        return product(self, other)

    __mul__, __rmul__ = __matmul__, __rmatmul__

    def dot(self, other: sp.MatrixExpr) -> sp.Expr:
        return dot(self, other)


class Row(sp.Transpose):
    _op_priority = 12.0

    def __matmul__(self, other: Any) -> Any:
        return product(self, other)

    __mul__ = __matmul__

    def _latex(self, printer: Any) -> str:
        return rf"{{{printer._print(self.arg)}}}^\top"


class _Scalar(sp.Expr):
    """A number made of matrices, which calculus treats as one variable."""

    is_commutative = is_real = _diff_wrt = True
    kind = NumberKind

    def _eval_derivative(self, variable: sp.Expr) -> sp.Expr | None:
        return None if variable in self.free_symbols else sp.Integer(variable == self)


class Inner(_Scalar):
    """A word of shape 1 × 1."""

    precedence = PRECEDENCE["Mul"]

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        text = " ".join(map(printer._print, self.args))
        return text if exp is None else rf"\left({text}\right)^{{{exp}}}"

    def _sympystr(self, printer: Any) -> str:
        return "*".join(map(printer._print, self.args))


class Entry(_Scalar):
    """Entry i of a column, j of a row, or (i, j) of a matrix."""


def vector(names: str, length: str = "p") -> Any:
    """Column vectors of an unspecified length, named as `sympy.symbols` names scalars.

    Parameters
    ----------
    names : str
        One name, or several separated by spaces or commas.
    length : str
        The name of their common length.

    Examples
    --------
    >>> X, beta = vector("X beta")
    >>> (X @ X.T).shape, (X.T @ beta).is_Matrix
    ((p, p), False)
    """
    if not isinstance(length, str | sp.Symbol):
        raise InputError(
            f"length names a vector's length, as in 'p'; got {length!r}. For a vector of a fixed length, "
            "write its entries in a sympy.Matrix."
        )
    size = sp.Symbol(str(length), integer=True, positive=True)
    return sp.symbols(names, cls=lambda name: Vector(name, size, 1))


def dot(left: sp.MatrixExpr, right: sp.MatrixExpr) -> sp.Expr:
    """The inner product of two vector expressions, as a scalar.

    >>> X, m = vector("X m")
    >>> dot(X - m, X - m)
    X.T*X - 2*X.T*m + m.T*m
    """
    return product(left.T, right)


def size(value: sp.Expr) -> Size:
    return value.shape if value.is_Matrix else (sp.S.One, sp.S.One)


def symbols_of(value: sp.Basic) -> set[sp.Expr]:
    """The free symbols, without the lengths of vectors."""
    lengths = {length for matrix in value.atoms(sp.MatrixExpr) for length in matrix.shape}
    return value.free_symbols - lengths


def transposed(value: sp.Expr) -> sp.Expr:
    if not value.is_Matrix:
        return value
    return from_terms({_reverse(word): scalar for word, scalar in terms(value).items()}, value.shape[::-1])


def product(left: Any, right: Any) -> sp.Expr:
    """`left` times `right`, expanded into words. A product of shape 1 × 1 is a scalar."""
    left, right = sp.sympify(left), sp.sympify(right)
    if left.is_Matrix and right.is_Matrix and left.cols != right.rows:
        raise InputError(
            f"Cannot multiply {left}, of shape {left.shape}, by {right}, of shape {right.shape}."
        )
    shape = (size(left if left.is_Matrix else right)[0], size(right if right.is_Matrix else left)[1])
    return from_terms(_times(terms(left), terms(right)), shape)


def total(values: list[sp.Expr]) -> sp.Expr:
    """The sum of values of one shape."""
    return from_terms(_plus(*map(terms, values)), size(values[0]))


def inverse(value: sp.Expr) -> sp.Expr:
    if not value.is_Matrix:
        return 1 / value
    (word, scalar), *others = terms(value).items()
    if others:
        return sp.Inverse(value)
    if not all(factor.is_square for factor in word):
        return from_terms({(sp.Inverse(sp.MatMul(*word)),): 1 / scalar}, value.shape)
    return from_terms({tuple(factor.inverse() for factor in reversed(word)): 1 / scalar}, value.shape)


def terms(value: sp.Expr) -> Terms:
    """Each word of a value, with its scalar. The empty word is the identity."""
    if not value.is_Matrix:
        return {(): commuting(value)} if value != 0 else {}
    if value.is_ZeroMatrix:
        return {}
    if value.is_Identity:
        return {(): sp.S.One}
    if isinstance(value, sp.MatAdd):
        return _plus(*map(terms, value.args))
    if isinstance(value, sp.MatMul):
        result: Terms = {(): sp.S.One}
        for factor in value.args:
            result = _times(result, terms(factor))
        return result
    if isinstance(value, sp.Transpose):
        return {_reverse(word): scalar for word, scalar in terms(value.arg).items()}
    return {(value,): sp.S.One}


def commuting(value: sp.Expr) -> sp.Expr:
    """`value` with each h(X) marked as a scalar: SymPy takes a function of a vector not to commute."""
    if value.is_commutative:
        return value
    return value.replace(
        lambda part: isinstance(part, AppliedUndef) and not part.is_commutative,
        lambda part: sp.Function(part.name, commutative=True)(*part.args),
    )


def from_terms(parts: Terms, shape: Size) -> sp.Expr:
    if shape == (1, 1):
        return parts.get((), sp.S.Zero)
    words = []
    for word, scalar in parts.items():
        factors = (*([] if scalar == 1 else [scalar]), *(word or [sp.Identity(shape[0])]))
        words.append(sp.MatMul(*factors) if len(factors) > 1 else factors[0])
    if len(words) > 1:
        return sp.MatAdd(*sorted(words, key=sp.default_sort_key))
    return words[0] if words else sp.ZeroMatrix(*shape)


def _reverse(word: Word) -> Word:
    return tuple(factor.T for factor in reversed(word))


def _plus(*summands: Terms) -> Terms:
    result: Terms = defaultdict(lambda: sp.S.Zero)
    for parts in summands:
        for word, scalar in parts.items():
            result[word] += scalar
    return {word: scalar for word, scalar in result.items() if scalar != 0}


def _times(left: Terms, right: Terms) -> Terms:
    return _plus(*(_contract(u + v, a * b) for u, a in left.items() for v, b in right.items()))


def _contract(word: Word, scalar: sp.Expr) -> Terms:
    """Cancel inverses, and move each stretch of shape 1 × 1 into the scalar."""
    kept: list[sp.MatrixExpr] = []
    for factor in word:
        kept.append(factor)
        if length := _identity_at_the_end(tuple(kept)):
            del kept[-length:]
            continue
        rows = [place for place, matrix in enumerate(kept) if matrix.rows == 1]
        if rows and factor.cols == 1:
            inner = tuple(kept[rows[-1] :])
            scalar *= Inner(*min(inner, _reverse(inner), key=lambda w: (len(str(w[0])), str(w))))
            del kept[rows[-1] :]
    return {tuple(kept): scalar}


def _identity_at_the_end(word: Word) -> int:
    """How many of the last factors are an inverse beside what it inverts; zero if none are."""
    for factor in word:
        if isinstance(factor, sp.Inverse):
            inverted = factor.arg.args if isinstance(factor.arg, sp.MatMul) else (factor.arg,)
            if word[-len(inverted) - 1 :] in ((factor, *inverted), (*inverted, factor)):
                return len(inverted) + 1
    return 0


def entry(value: sp.Expr) -> sp.Expr:
    """The (i, j) entry of a value."""
    if not value.is_Matrix:
        return value
    if value.shape == (1, 1):
        return from_terms(_times(terms(value), {(): sp.S.One}), value.shape)
    result = sp.S.Zero
    for word, scalar in terms(value).items():
        word = word or (sp.Identity(value.rows),)
        cut = next((place for place, factor in enumerate(word, 1) if factor.cols == 1), 0)
        pieces = [piece for piece in (word[:cut], word[cut:]) if piece]
        result += scalar * math.prod(Entry(sp.MatMul(*p) if len(p) > 1 else p[0]) for p in pieces)
    return result


def flipped(value: sp.Expr) -> sp.Expr:
    """An entry with i and j exchanged."""
    return value.xreplace({part: Entry(transposed(part.args[0])) for part in value.atoms(Entry)})


def by_entries(value: sp.Expr) -> dict[sp.Expr, sp.Expr]:
    """The scalar that multiplies each product of entries, with nothing else expanded."""
    if not value.has(Entry):
        return {sp.S.One: value}
    if isinstance(value, Entry):
        return {value: sp.S.One}
    result: dict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    if value.is_Add:
        pairs = [pair for term in value.args for pair in by_entries(term).items()]
    else:
        first, rest = map(by_entries, value.as_two_terms())
        pairs = [(u * v, a * b) for u, a in first.items() for v, b in rest.items()]
    for entries, scalar in pairs:
        result[entries] += scalar
    return result


def from_entry(value: sp.Expr, shape: Size | None = None) -> sp.Expr:
    """The value whose (i, j) entry this is. Only a zero needs to be told its shape."""
    parts = []
    for entries, scalar in by_entries(value).items():
        matrices = [part.args[0] for part in sp.Mul.make_args(entries) if part != 1]
        matrices.sort(key=lambda matrix: matrix.rows == 1)
        if matrices:
            shape = matrices[0].rows, matrices[-1].cols
        parts.append(terms(sp.MatMul(scalar, *matrices) if matrices else scalar))
    return from_terms(_plus(*parts), shape or (1, 1))


def substituted(value: sp.Expr, changes: dict[sp.Expr, sp.Expr]) -> sp.Expr:
    """`value` with scalars or vectors replaced, and its products multiplied out again."""
    if value in changes:
        return changes[value]
    if not value.args or not any(map(value.has, changes)):
        return value
    parts = [substituted(part, changes) for part in value.args]
    if isinstance(value, Inner | sp.MatMul):
        return reduce(product, parts)
    if isinstance(value, sp.Transpose):
        return transposed(*parts)
    return total(parts) if isinstance(value, sp.MatAdd) else value.func(*parts)
