"""Table declarations, typed parsing and pandera schemas."""

import os

# Where this is unset, importing pandera sets it, and Arrow then drops the offsets of datetimes.
os.environ["PYARROW_IGNORE_TIMEZONE"] = ""
