description: Load of the substations
blocks: [substation-load]
