# yaml-language-server: $schema=../../schemas/templates.json
description: Energy of the large customers
blocks: [customer-energy]
