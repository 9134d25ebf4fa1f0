# yaml-language-server: $schema=../../schemas/exports.json
description: Energy of the large customers, for invoicing
template: billing
target: billing
period: monthly
timezone: Europe/Vienna
start: ${DEMO_MONTH}-01T05:00:00
active: true
health_check: true
notify: [billing@example.org]
