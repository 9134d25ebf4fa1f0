# yaml-language-server: $schema=../../schemas/blocks.json
description: What large customers are billed for
source: meters
where: {site: customer}
varieties: ["*_energy"]
