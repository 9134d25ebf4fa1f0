description: Power quality for the operator
template: grid-state
target: operator
period: hourly
timezone: Europe/Vienna
start: ${DEMO_MONDAY}T00:05:00
notes: The format is still to be agreed.
draft: true
active: false
