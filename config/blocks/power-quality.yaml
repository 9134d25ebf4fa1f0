# yaml-language-server: $schema=../../schemas/blocks.json
description: Voltage and reactive energy of the substations
source: meters
where: {site: substation}
varieties: [voltage, reactive_energy]
