# yaml-language-server: $schema=../../schemas/gateways.json
# Monthly posting batches as a tax adviser's DATEV exports them. The data is generated.
description: DATEV exports of three clients
source_id: 20
source: {kind: datev_extf, path: var/demo/bookkeeping}
target: {schema: bookkeeping}
schedules:
  # Files that have not changed are skipped by their hash, so looking often costs little.
  hourly: {cron: "10 * * * *"}
