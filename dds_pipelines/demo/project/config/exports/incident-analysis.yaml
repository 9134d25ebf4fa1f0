description: All substation readings around a fault, on request
template: grid-state
target: controlling
period: adhoc
timezone: Europe/Vienna
start: ${DEMO_MONDAY}T00:00:00
active: true
