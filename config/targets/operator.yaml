# yaml-language-server: $schema=../../schemas/targets.json
kind: files
description: Plain CSV for the transmission operator
directory: operator
max_confidentiality: internal
