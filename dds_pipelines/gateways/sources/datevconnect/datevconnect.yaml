# The lists of DATEVconnect Accounting, by dataset, with the fields that its version 1.7.4 declares.
# A table is named after its endpoint. DATEV sends days as local midnight, so they are dates here.
master_data:
  clients:
    query: {expand: all}
    columns:
      company_data: json
      id: text
      name: text
      number: text
  fiscal-years:
    columns:
      id: text
      account_length: integer
      account_system: integer
      advance_turnover_tax_return: text
      basis_of_checking_account_function: text
      begin: date
      client_number: integer
      consultant_number: integer
      cost_length: integer
      creditor_term_of_payment_id: integer
      currency_code: text
      debitor_term_of_payment_id: integer
      end: date
      is_invoice_date_check_on: boolean
      is_locked: boolean
      is_using_delivery_date: boolean
      is_using_receivable_type: boolean
      legal_form: text
      method_of_determining_net_income: text
      national_right: text
      taxation_method: text
      is_using_referencesystem: boolean
      is_using_individual_referencesystem: boolean
  general-ledger-accounts:
    columns:
      id: text
      account_number: integer
      additional_function: integer
      caption: text
      function_description: text
      function_extension: integer
      main_function: integer
      main_function_number: integer
      tax_rates: json
  debitors:
    query: {expand: all}
    columns: &partner
      id: text
      account_number: integer
      accounting_information: json
      addressee_id: text
      alternative_search_name: text
      business_partner_number: text
      business_partner_relation_id: text
      caption: text
      complimentary_close: text
      correspondence_title: text
      date_last_modification: timestamptz
      eu_vat_id_country_code: text
      eu_vat_id_number: text
      is_business_partner_active: boolean
      is_organization_business_partner: boolean
      legal_entity_type: text
      salutation: text
      short_name: text
      third_party_number: text
      natural_person: json
      legal_person: json
      not_specified_person: json
      addresses: json
      communications: json
      banks: json
  creditors:
    query: {expand: all}
    columns: *partner
  terms-of-payment:
    columns:
      id: text
      caption: text
      due_type: text
      cash_discount1_percentage: decimal
      cash_discount2_percentage: decimal
      due_in_days: json
      due_as_period: json
  accounting-transaction-keys:
    columns:
      id: text
      additional_function: text
      caption: text
      cases_related_to_goods_and_services: integer
      date_from: date
      date_to: date
      factor2_account1: integer
      factor2_account2: integer
      factor2_percent: decimal
      is_tax_rate_selectable: boolean
      number: integer
      tax_rate: decimal
      group: text
accounting:
  account-postings:
    paged: false
    query: {expand: all}
    columns:
      id: text
      account_number: integer
      accounting_reason: text
      accounting_sequence_id: text
      accounting_transaction_key: integer
      accounting_transaction_key49_additional_function: integer
      accounting_transaction_key49_main_function_number: integer
      accounting_transaction_key49_main_function_type: integer
      additional_functions_for_goods_and_services: integer
      additional_information: json
      amount_credit: decimal
      amount_debit: decimal
      amount_entered: decimal
      advance_payment: json
      billing_reference: text
      cash_discount_type: text
      cases_related_to_goods_and_services: integer
      contra_account_number: integer
      currency_code: text
      currency_code_of_base_transaction_amount: text
      date: date
      date_assigned_tax_period: date
      delivery_date: date
      differing_taxation_method: text
      document_field1: text
      document_field2: text
      document_link: text
      eu_tax_rate: decimal
      eu_tax_rate_for_country_of_origin: decimal
      eu_vat_id: text
      eu_vat_id_for_country_of_origin: text
      exchange_rate: decimal
      general_reversal: boolean
      is_opening_balance_posting: boolean
      kost_quantity: decimal
      kost1_cost_center_id: text
      kost2_cost_center_id: text
      open_item_information: json
      mark_of_origin: text
      posting_description: text
      record_type: text
      tax_rate: decimal
  accounting-sums-and-balances:
    columns:
      id: text
      account_number: integer
      accounting_sums_and_balances_month_values: json
      annual_value_debit: decimal
      annual_value_credit: decimal
      balance: decimal
      balance_debit_credit_identifier: text
      caption: text
      opening_balance_sheet: decimal
      opening_balance_sheet_debit_credit_identifier: text
  accounting-sequences-processed:
    columns:
      id: text
      accounting_reason: text
      accounting_sequence_id: text
      application_information: text
      date_committed: date
      date_from: date
      date_to: date
      description: text
      initials: text
      inspection_status: text
      is_committed: boolean
      mark_of_origin: text
      record_type: text
open_items:
  accounts-receivable:
    query: {expand: all}
    key: id
    columns:
      id: text
      accounting_sequence_id: text
      account_number: integer
      additional_information: json
      amount_debit: decimal
      amount_credit: decimal
      amount_entered: decimal
      assessment_year: integer
      assigned_due_date: date
      balance_type: text
      business_partner_bank_position: integer
      circumstance_type: integer
      client_bank_position: integer
      contra_account_number: integer
      currency_code: text
      date: date
      debit_credit_identifier: text
      document_field1: text
      document_field2: text
      document_link: text
      due_date: date
      due_days: integer
      dunning_level: text
      dunning_date1: date
      dunning_date2: date
      dunning_date3: date
      enforcement_date: date
      evidence_type: text
      exchange_rate: decimal
      has_dunning_block: boolean
      has_interest_block: boolean
      is_cleared: boolean
      is_condensed: boolean
      kost1_cost_center_id: text
      kost2_cost_center_id: text
      kost_quantity: decimal
      minor_difference: text
      open_balance_of_item: decimal
      open_item_indicator: text
      open_item_number: text
      payment_indicator: text
      payment_method: text
      posting_description: text
      posting_record_number: integer
      receivables_type_id: text
      sepa_mandate_reference: text
      tax_rate: decimal
      temp_dunning_block: date
      term_of_payment_id: integer
      various_address_id: text
      balancing_type: text
  accounts-payable:
    query: {expand: all}
    key: id
    columns:
      id: text
      accounting_sequence_id: text
      account_number: integer
      additional_information: json
      amount_debit: decimal
      amount_credit: decimal
      amount_entered: decimal
      assessment_year: integer
      assigned_due_date: date
      business_partner_bank_position: integer
      circumstance_type: integer
      client_bank_position: integer
      contra_account_number: integer
      currency_code: text
      date: date
      debit_credit_identifier: text
      document_field1: text
      document_field2: text
      document_link: text
      due_date: date
      due_days: integer
      evidence_type: text
      exchange_rate: decimal
      has_dunning_block: boolean
      has_interest_block: boolean
      is_cleared: boolean
      is_condensed: boolean
      kost1_cost_center_id: text
      kost2_cost_center_id: text
      kost_quantity: decimal
      minor_difference: text
      open_balance_of_item: decimal
      open_item_indicator: text
      open_item_number: text
      payment_indicator: text
      payment_method: text
      posting_description: text
      posting_record_number: integer
      receivables_type_id: text
      sepa_mandate_reference: text
      tax_rate: decimal
      temp_dunning_block: date
      term_of_payment_id: integer
      various_address_id: text
      balancing_type: text
cost_accounting:
  cost-systems:
    columns:
      id: text
      short_name: text
      is_activated_for_postings: boolean
      cost_field: text
      number: decimal
  cost-centers:
    paged: false
    parent: cost-systems
    columns:
      id: text
      properties: json
      cost_rates: json
      creation_date: date
      date_last_modification: timestamptz
      email: text
      long_name: text
      note: text
      short_name: text
      postable_from: date
      postable_to: date
      reference_value: text
      responsible: text
      city_code: text
      city: text
      street: text
