"""A generated ERP: three companies that invoice and book every working day, over years."""

from datetime import date, datetime, timedelta

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways import fiscal_year_of
from dds_pipelines.storage.connections import ensure_schema, fetch_value

_SCHEMA = "demo_erp"
# The one that the gateway's file lists under `closed_years`.
_CLOSED_YEAR = 2025
# Number, name, first day of the fiscal year, and invoices on an average day.
_COMPANIES = (
    (100, "Stadtwerke Netz GmbH", "01-01", 5),
    (200, "Stadtwerke Vertrieb GmbH", "01-01", 8),
    (300, "Stadtwerke Wärme GmbH", "07-01", 3),
)

_TABLES = """
    CREATE TABLE companies (
        company_id integer PRIMARY KEY, name text, booked_until date, volume integer);
    CREATE TABLE accounts (account text PRIMARY KEY, name text, kind text);
    CREATE TABLE customers (
        company_id integer, customer_no integer, name text, postcode varchar(4), town text,
        PRIMARY KEY (company_id, customer_no));
    CREATE TABLE invoices (
        invoice_id bigint PRIMARY KEY, company_id integer, customer_no integer, invoice_date date,
        net numeric(12,2), tax numeric(12,2));
    CREATE TABLE invoice_lines (
        invoice_id bigint, line smallint, item text,
        quantity numeric(10,3), unit_price numeric(10,4), net numeric(12,2),
        PRIMARY KEY (invoice_id, line));
    CREATE TABLE journal (
        company_id integer, document text, line smallint, posting_date date, account text,
        debit numeric(14,2), credit numeric(14,2), narrative text);
    INSERT INTO accounts VALUES
        ('2000', 'Forderungen aus Lieferungen', 'asset'), ('2800', 'Bank', 'asset'),
        ('3500', 'Umsatzsteuer', 'liability'), ('4000', 'Umsatzerlöse', 'revenue');
    -- A number from 0 to n - 1 that depends on the seed alone.
    CREATE FUNCTION chance(seed text, n integer) RETURNS integer IMMUTABLE LANGUAGE sql
        AS 'SELECT (hashtext(seed) & 2147483647) % n'"""

_CUSTOMERS = """
    INSERT INTO customers
    SELECT company_id, 10000 + n,
        (ARRAY['Bäckerei', 'Gasthof', 'Tischlerei', 'Autohaus', 'Gärtnerei', 'Apotheke'])[1 + n % 6]
            || (ARRAY[' am Markt', ' zur Post', ' Nord', ' an der Au', ' Süd', ' am Bahnhof',
                      ' Mitte', ' am See', ' West', ' im Tal'])[1 + n / 6],
        (ARRAY['4020', '4600', '4400', '4810'])[1 + town],
        (ARRAY['Linz', 'Wels', 'Steyr', 'Gmunden'])[1 + town]
    FROM companies, generate_series(0, 59) n, chance(company_id || '/' || n, 4) town"""

# An invoice is booked on its day, and its payment three weeks later.
_NEW_DAYS = """
    WITH heads AS (
        SELECT (to_char(day, 'YYMMDD') || company_id || lpad(n::text, 2, '0'))::bigint AS id,
            company_id, day::date
        FROM companies, generate_series(booked_until + 1, %(today)s::date, '1 day') day,
            generate_series(1, 1 + chance(company_id || day::date::text, 2 * volume)) n
        WHERE extract(isodow FROM day) < 7 OR extract(day FROM day) = 1),
    lines AS (
        INSERT INTO invoice_lines
        SELECT id, line, item, quantity, price, round(quantity * price, 2)
        FROM heads, generate_series(1, 1 + chance(id::text, 4)) line
        JOIN (VALUES (1, 'Arbeit kWh', 0.1874, 9000000), (2, 'Netznutzung kWh', 0.0612, 9000000),
                     (3, 'Leistung kW', 4.35, 60000), (4, 'Service Stunde', 86.5, 6000))
            AS items (line, item, price, most) USING (line),
        LATERAL (SELECT round((1 + chance(id || '/' || line, most)) / 1000.0, 3) AS quantity) q
        RETURNING invoice_id, net),
    issued AS (
        INSERT INTO invoices
        SELECT id, company_id, 10000 + chance('c' || id, 60), day, sum(net), round(sum(net) / 5, 2)
        FROM heads JOIN lines ON invoice_id = id GROUP BY id, company_id, day
        RETURNING *),
    paid AS (
        SELECT i.* FROM (TABLE issued UNION ALL TABLE invoices) i JOIN companies USING (company_id)
        WHERE invoice_date + 21 > booked_until AND invoice_date + 21 <= %(today)s::date),
    booked AS (
        INSERT INTO journal
        SELECT company_id, 'AR' || invoice_id, line, invoice_date, account, debit, credit,
            'Ausgangsrechnung'
        FROM issued,
            LATERAL (VALUES (1, '2000', net + tax, 0), (2, '4000', 0, net), (3, '3500', 0, tax))
            AS entry (line, account, debit, credit)
        UNION ALL
        SELECT company_id, 'BK' || invoice_id, line, invoice_date + 21, account, debit, credit,
            'Zahlungseingang'
        FROM paid, LATERAL (VALUES (1, '2800', net + tax, 0), (2, '2000', 0, net + tax))
            AS entry (line, account, debit, credit))
    UPDATE companies SET booked_until = %(today)s"""


def top_up(project_folder: ProjectFolder, now: datetime) -> None:
    """Create the demo's ERP database if need be, and add postings up to today."""
    today = now.astimezone(project_folder.zone).date()
    with project_folder.connect() as erp, erp.transaction():
        ensure_schema(erp, _SCHEMA)
        erp.execute(f"SET LOCAL search_path = {_SCHEMA}; SET LOCAL jit = off")
        if not fetch_value(erp, "SELECT to_regclass('companies')"):
            erp.execute(_TABLES)
            rows = [(n, name, _eve(today, start), size) for n, name, start, size in _COMPANIES]
            erp.cursor().executemany("INSERT INTO companies VALUES (%s, %s, %s, %s)", rows)
            erp.execute(_CUSTOMERS)
        if fetch_value(erp, "SELECT min(booked_until) FROM companies") < today:
            erp.execute(_NEW_DAYS, {"today": today})


def _eve(today: date, start: str) -> date:
    """The day before the fiscal year before last began, or the closed year if that is earlier."""
    first = min(fiscal_year_of(today, start) - 2, _CLOSED_YEAR)
    return date.fromisoformat(f"{first}-{start}") - timedelta(days=1)
