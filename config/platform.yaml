# yaml-language-server: $schema=../schemas/platform.json
timezone: Europe/Vienna
demo: true      # keeps the generated source data up to date; remove it in a real project
