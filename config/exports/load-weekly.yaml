# yaml-language-server: $schema=../../schemas/exports.json
description: Last week's load as a spreadsheet
template: grid-load
target: controlling
period: weekly
timezone: Europe/Vienna
start: ${DEMO_MONDAY}T07:00:00
active: true
