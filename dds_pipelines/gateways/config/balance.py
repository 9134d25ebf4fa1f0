"""A table's balance rules."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.gateways.config.selection import Names


class Balance(Spec):
    """A rule that debit equals credit, in each slice or in each of its documents."""

    debit: Text | None = Field(None, description="A column whose sum must equal that of `credit`.")
    credit: Text | None = Field(None, description="Without it, `debit` must sum to zero.")
    amount: Text | None = Field(
        None, description="Instead of `debit`: a column whose side is given by `indicator`."
    )
    indicator: Text | None = Field(None, description="The column that says debit or credit.")
    debit_marks: Names = Field(("S", "D"), description="The indicator's values for debit.")
    credit_marks: Names = Field(("H", "C"), description="The indicator's values for credit.")
    per: Names = Field(
        (), description="The columns that name a document. Each must then balance by itself."
    )
    on_failure: Literal["fail", "warn"] = Field(
        "fail", description="`warn` loads the rows all the same."
    )

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        has_sides = bool(self.debit) and not (self.amount or self.indicator)
        has_indicator = bool(self.amount and self.indicator) and not (self.debit or self.credit)
        if not (has_sides or has_indicator):
            raise ValueError(
                "Write `debit` with an optional `credit`, or else `amount` with `indicator`."
            )
        debits, credits = self.marks
        if has_indicator and (not debits or not credits or debits & credits):
            raise ValueError("`debit_marks` and `credit_marks` each need values of their own.")
        return self

    @property
    def marks(self) -> tuple[set[str], set[str]]:
        """Those for debit and those for credit, without outer blanks and in upper case."""
        debits, credits = self.debit_marks, self.credit_marks
        return {m.strip().upper() for m in debits}, {m.strip().upper() for m in credits}

    @property
    def is_plain(self) -> bool:
        """Whether it only stops a slice whose two sums differ, which needs no look at the rows."""
        return not (self.per or self.indicator) and self.on_failure == "fail"

    @property
    def amounts(self) -> list[str]:
        """The columns that it adds up."""
        return [name for name in (self.debit, self.credit, self.amount) if name]

    @property
    def columns(self) -> list[str]:
        """All columns that it reads."""
        return [*self.amounts, *filter(None, [self.indicator]), *self.per]
