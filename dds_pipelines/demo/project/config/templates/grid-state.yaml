description: Everything that the substations measure
blocks: [substation-load, power-quality]
