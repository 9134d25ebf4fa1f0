"""How closely data must be held."""

from enum import Enum
from functools import total_ordering


@total_ordering
class Confidentiality(Enum):
    """Ordered from open to closed."""

    PUBLIC = "public"
    INTERNAL = "internal"
    CONFIDENTIAL = "confidential"
    STRICTLY_CONFIDENTIAL = "strictly_confidential"

    def __lt__(self, other: "Confidentiality") -> bool:
        return _RANKS[self] < _RANKS[other]

    def __str__(self) -> str:
        return self.value


_RANKS = {level: rank for rank, level in enumerate(Confidentiality)}
