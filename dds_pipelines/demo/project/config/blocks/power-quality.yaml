description: Voltage and reactive energy of the substations
source: meters
where: {site: substation}
varieties: [voltage, reactive_energy]
