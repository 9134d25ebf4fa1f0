description: Yesterday's load for the transmission operator
template: grid-load
target: operator
period: daily
timezone: Europe/Vienna
start: ${DEMO_MONDAY}T06:00:00
active: true
health_check: true
notify: [grid-operations@example.org]
