from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.exports.calculation.decimals import Decimals, as_decimal128

UNITS = st.integers(-2000, 2000) | st.integers(-(2**63), 2**63) | st.integers(-(10**30), 10**30)
NUMBERS = st.builds(
    lambda u, e: Decimal(f"{u}E{e}"), UNITS, st.integers(-3, 0) | st.integers(-25, 3)
)


def plain(number):
    return f"{abs(number) if number == 0 else number:f}"


@settings(max_examples=150)
@given(st.lists(NUMBERS, min_size=1, max_size=6), NUMBERS, st.integers(1, 3000))
def test_arithmetic_agrees_with_pythons_decimals(numbers, factor, count):
    parsed, whole = Decimals.parse(pa.array(["0", *map(str, numbers)])[1:]), np.array([0])
    with localcontext(prec=200):
        numbers, factor = [Decimal(f"{number:f}") for number in numbers], Decimal(f"{factor:f}")
        assert parsed.text().to_pylist() == list(map(plain, numbers))
        assert parsed.reduced(np.add, whole).text()[0].as_py() == plain(sum(numbers))
        assert Decimal(parsed.reduced(np.minimum, whole).text()[0].as_py()) == min(numbers)
        assert parsed.times(factor).text().to_pylist() == [plain(n * factor) for n in numbers]
        changes = parsed.minus(parsed.take(slice(None, None, -1))).text().to_pylist()
        assert changes == [plain(a - b) for a, b in zip(numbers, numbers[::-1], strict=True)]
        quotients = parsed.divided(np.full(len(numbers), count)).text().to_pylist()
        for number, quotient in zip(numbers, map(Decimal, quotients), strict=True):
            exact, place = Fraction(number) / count, Fraction(10) ** number.as_tuple().exponent
            allowed = min(max(abs(exact) / 10**14, place / 10**12), place) / 2
            assert abs(Fraction(quotient) - exact) <= allowed


def test_a_mean_has_no_more_digits_than_it_needs():
    sums = Decimals.parse(pa.array(["0.50", "4.00", "-2", "100000.001", "0.0"]))
    means = sums.divided(np.array([4, 4, 3, 3, 7])).text().to_pylist()
    assert means == ["0.125", "1.00", "-0.666666666667", "33333.3336666667", "0.0"]


@given(st.lists(st.integers(-(10**16), 10**16) | st.integers(-999, 999), min_size=1), st.data())
def test_numbers_of_one_scale_keep_every_digit_on_their_way_through_floats(units, data):
    scale, digits = data.draw(st.integers(0, 14)), data.draw(st.integers(13, 17))
    units = [int(str(one)[:digits]) for one in (*units, 10**17 - 1, 1 - 10**17)]
    numbers = [Decimal(one).scaleb(-scale) for one in units]
    text = pa.array(["1", *map(plain, numbers)])[1:]
    parsed = Decimals.parse(text)
    assert (parsed.units.tolist(), parsed.text()) == (units, text)
    typed = as_decimal128(text, pa.decimal128(38, 18))
    assert typed.to_pylist() == numbers if typed else not scale or digits > 15
