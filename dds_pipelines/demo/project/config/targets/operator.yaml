kind: files
description: Plain CSV for the transmission operator
directory: operator
max_confidentiality: internal
