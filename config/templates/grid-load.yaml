# yaml-language-server: $schema=../../schemas/templates.json
description: Load of the substations
blocks: [substation-load]
