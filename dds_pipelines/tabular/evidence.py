"""Settles which of two notations a column uses, wherever its batches happen to be cut."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.tabular.arrays import first_row


class Ambiguous(BadData):
    """A value has two readings. `row` is its place in the batch at hand, if it is there."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


@dataclass
class NotationEvidence:
    """Finds a column's notation from its unambiguous values, the witnesses.

    If the witnesses of a column disagree, or there are none, its doubtful values are refused.
    """

    setting: str
    readings: dict[str, str]  # the setting's values, and what each means
    look_ahead: Callable[[], Iterable[pa.Array]]
    witnesses: dict[str, str] = field(default_factory=dict)
    doubtful: str | None = None

    def hear(self, reading: str, text: pa.Array, proves_it: pa.Array) -> bool:
        if reading not in self.witnesses and (row := first_row(proves_it)) is not None:
            self.witnesses[reading] = text[row].as_py()
        return bool(proves_it.true_count)

    def settle(
        self, text: pa.Array, in_doubt: pa.Array, examine: Callable[[pa.Array], bool]
    ) -> str | None:
        """The reading of doubtful values; None while there are none.

        `examine` hears the witnesses in other text, and says whether there were any.
        """
        row = first_row(in_doubt)
        if self.doubtful is None:
            if row is None:
                return None
            self.doubtful = text[row].as_py()
            # From the top, so that any choice of rows gets the same answer as the whole column.
            any(map(examine, self.look_ahead()))
        if len(self.witnesses) == 1:
            return next(iter(self.witnesses))
        value = self.doubtful if row is None else text[row].as_py()
        why = "no other value in the column decides it"
        if self.witnesses:
            why = 'the column holds both "{}" and "{}"'.format(*self.witnesses.values())
        choices = " or ".join(f'"{key}" ({meaning})' for key, meaning in self.readings.items())
        message = (
            f'"{value}" can be read in two ways, and {why}. Set `{self.setting}` to {choices}.'
        )
        raise Ambiguous(message, row)
