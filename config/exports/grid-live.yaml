# yaml-language-server: $schema=../../schemas/exports.json
description: Substation readings for the dashboards
template: grid-state
target: warehouse
period: quarter_hourly
timezone: Europe/Vienna
start: ${DEMO_MONDAY}T00:01:00
look_back_windows: 4    # readings that arrive up to an hour late are exported too
active: true
retry: {max_attempts: 5, max_duration_seconds: 900, interval_seconds: 60}
