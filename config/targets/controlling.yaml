# yaml-language-server: $schema=../../schemas/targets.json
kind: files
description: Opens in a German Excel with a double click
directory: controlling
max_confidentiality: internal
csv: {layout: wide, delimiter: ";", decimal: ",", bom: true}
