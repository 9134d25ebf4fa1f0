description: Energy of the large customers
blocks: [customer-energy]
