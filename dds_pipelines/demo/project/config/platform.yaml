timezone: Europe/Vienna
demo: true      # keeps the generated source data up to date; remove it in a real project
