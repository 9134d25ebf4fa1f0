# yaml-language-server: $schema=../../schemas/blocks.json
description: Active energy of every substation, new ones included
source: meters
where: {site: substation}
varieties: [active_energy]
labels:
  UW-101/active_energy: Harbour
  UW-102/active_energy: Old Town
  UW-103/active_energy: Airfield
  UW-201/active_energy: Riverside
  UW-202/active_energy: Vineyards
  UW-203/active_energy: Rail Yard
