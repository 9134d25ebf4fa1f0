# yaml-language-server: $schema=../../schemas/targets.json
kind: database
description: Staging tables for dashboards
schema: exports
max_confidentiality: internal
