kind: database
description: Staging tables for dashboards
schema: exports
max_confidentiality: internal
