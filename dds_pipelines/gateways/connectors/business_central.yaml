# The entity sets of a Business Central gateway that names none, by dataset.
accounting:
  generalLedgerEntries: {date_column: postingDate}
master_data:
  companies: {shared: true}
  accounts: {}
  accountingPeriods: {}
