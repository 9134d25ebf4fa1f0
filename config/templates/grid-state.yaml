# yaml-language-server: $schema=../../schemas/templates.json
description: Everything that the substations measure
blocks: [substation-load, power-quality]
