# yaml-language-server: $schema=../../schemas/gateways.json
description: The ERP of three companies of one group, in PostgreSQL.
source_id: 1
source: {kind: sql, url: "${DDS_DATABASE_URL}", schema: demo_erp}
target: {schema: staging}
tenants:
  column: company_id
  names: {table: companies, key: company_id, name: name}
  fiscal_year_starts: {"300": "07-01"}
datasets:
  accounting:
    journal:
      date_column: posting_date
      balance: [{debit: debit, credit: credit, per: document}]
    accounts: {shared: true}
    companies: {shared: true}
  sales:
    invoices: {date_column: invoice_date}
    invoice_lines: {via: {table: invoices, key: invoice_id}}
    customers: {}
schedules:
  hourly: {cron: "10 * * * *", select: {fiscal_years: current}}
  nightly: {cron: "30 2 * * *"}
  proof: {cron: "30 2 * * 0", verify: true, select: {fiscal_years: ..current-2}}
closed_years:
  2025: ["100", "200"]
health_check: true
