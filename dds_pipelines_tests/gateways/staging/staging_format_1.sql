-- pg_dump of a staging schema in format 1, after a first load.
CREATE SCHEMA staging;
CREATE TABLE staging._dds_format (
    version integer
);
CREATE TABLE staging._dds_slices (
    source_id integer NOT NULL,
    table_name text NOT NULL,
    tenant text,
    fiscal_year integer,
    source_rows bigint,
    staged_rows bigint DEFAULT 0 NOT NULL,
    loaded_rows bigint,
    sums jsonb,
    fingerprint text,
    loaded_at timestamp with time zone,
    refreshed_at timestamp with time zone,
    error text
);
CREATE TABLE staging._dds_tables (
    source_id integer NOT NULL,
    table_name text NOT NULL,
    staged_name text NOT NULL,
    gateway text NOT NULL,
    source text NOT NULL,
    dataset text NOT NULL,
    by_tenant boolean NOT NULL,
    by_year boolean NOT NULL,
    columns jsonb DEFAULT '{}'::jsonb NOT NULL,
    declared_columns jsonb DEFAULT '[]'::jsonb NOT NULL,
    vanished_columns jsonb DEFAULT '[]'::jsonb NOT NULL,
    memory jsonb DEFAULT '{}'::jsonb NOT NULL,
    error text
);
CREATE TABLE staging._dds_tenants (
    source_id integer NOT NULL,
    gateway text NOT NULL,
    tenant text NOT NULL,
    name text NOT NULL,
    aliases text[] NOT NULL,
    vanished_at timestamp with time zone
);
CREATE VIEW staging._dds_inventory AS
 SELECT t.gateway,
    t.source_id AS "DatenquellenID",
    s.tenant,
    NULLIF(n.name, ''::text) AS tenant_name,
    s.fiscal_year,
    t.dataset,
    t.table_name,
    t.staged_name,
    s.source_rows,
    s.staged_rows,
    s.refreshed_at,
    s.loaded_at,
        CASE
            WHEN (n.vanished_at IS NOT NULL) THEN 'vanished'::text
            WHEN (s.error IS NOT NULL) THEN 'failed'::text
            WHEN (s.loaded_rows IS NULL) THEN 'not loaded'::text
            WHEN (s.loaded_rows <> s.staged_rows) THEN 'damaged'::text
            WHEN (s.source_rows <> s.staged_rows) THEN 'outdated'::text
            ELSE 'passed'::text
        END AS check_result,
    s.error,
    t.by_tenant,
    t.by_year
   FROM ((staging._dds_slices s
     JOIN staging._dds_tables t USING (source_id, table_name))
     LEFT JOIN staging._dds_tenants n ON (((n.source_id = t.source_id) AND (n.gateway = t.gateway) AND (n.tenant = s.tenant))))
  WHERE ((s.source_rows IS DISTINCT FROM 0) OR (s.staged_rows > 0) OR (s.error IS NOT NULL));
CREATE TABLE staging._dds_progress (
    pid integer NOT NULL,
    gateway text NOT NULL,
    run_id bigint,
    step text NOT NULL,
    rows_done bigint NOT NULL,
    rows_total bigint,
    updated_at timestamp with time zone NOT NULL
);
CREATE TABLE staging.postings (
    "DatenquellenID" integer NOT NULL,
    id integer,
    tenant text,
    day date,
    amount numeric(12,2),
    note text,
    _tenant text,
    _fiscal_year integer
);
INSERT INTO staging._dds_format VALUES (1);
INSERT INTO staging._dds_slices VALUES (1, 'postings', 'a', 2015, 1, 1, 1, '{"amount": "1.00"}', '4c9c0d9a3d182a190d6cb74ac9a5edcf', '2025-01-02 18:44:05.972638+00', '2025-01-02 18:44:05.972638+00', NULL);
INSERT INTO staging._dds_slices VALUES (1, 'postings', 'a', 2023, 1, 1, 1, '{"amount": "10.00"}', 'c7ea54a9624d702f927818806a6ab085', '2025-01-02 18:44:05.972638+00', '2025-01-02 18:44:05.972638+00', NULL);
INSERT INTO staging._dds_slices VALUES (1, 'postings', 'a', 2024, 2, 2, 2, '{"amount": "15.40"}', '22af31614c910c14b430d140e13851ba', '2025-01-02 18:44:05.972638+00', '2025-01-02 18:44:05.972638+00', NULL);
INSERT INTO staging._dds_slices VALUES (1, 'postings', 'b', 2023, 1, 1, 1, '{"amount": "40.00"}', '7ee20e45518b6498b548a6548410c33e', '2025-01-02 18:44:05.972638+00', '2025-01-02 18:44:05.972638+00', NULL);
INSERT INTO staging._dds_slices VALUES (1, 'postings', 'b', 2024, 1, 1, 1, '{"amount": "50.00"}', '59da8220cd5de7cbd88a30a5e2d72d8d', '2025-01-02 18:44:05.972638+00', '2025-01-02 18:44:05.972638+00', NULL);
INSERT INTO staging._dds_tables VALUES (1, 'postings', 'postings', 'erp', '092ea1e9b07fb60ab2cc25c66b6c8461', 'books', true, true, '{"id": "id", "day": "day", "note": "note", "amount": "amount", "tenant": "tenant"}', '["id", "tenant", "day", "amount", "note"]', '[]', '{}', NULL);
INSERT INTO staging._dds_tenants VALUES (1, 'erp', 'a', '', '{}', NULL);
INSERT INTO staging._dds_tenants VALUES (1, 'erp', 'b', '', '{}', NULL);
INSERT INTO staging.postings VALUES (1, 0, 'a', '2015-05-01', 1.00, 'archived', 'a', 2015);
INSERT INTO staging.postings VALUES (1, 1, 'a', '2023-05-01', 10.00, 'one', 'a', 2023);
INSERT INTO staging.postings VALUES (1, 2, 'a', '2024-05-01', 20.50, 'two', 'a', 2024);
INSERT INTO staging.postings VALUES (1, 3, 'a', '2024-06-01', -5.10, 'three', 'a', 2024);
INSERT INTO staging.postings VALUES (1, 4, 'b', '2023-05-01', 40.00, 'four', 'b', 2023);
INSERT INTO staging.postings VALUES (1, 5, 'b', '2024-05-01', 50.00, 'five', 'b', 2024);
ALTER TABLE ONLY staging._dds_progress
    ADD CONSTRAINT _dds_progress_pkey PRIMARY KEY (pid);
ALTER TABLE ONLY staging._dds_tables
    ADD CONSTRAINT _dds_tables_pkey PRIMARY KEY (source_id, table_name);
ALTER TABLE ONLY staging._dds_tenants
    ADD CONSTRAINT _dds_tenants_pkey PRIMARY KEY (source_id, gateway, tenant);
CREATE UNIQUE INDEX _dds_slices_key ON staging._dds_slices USING btree (source_id, table_name, COALESCE(tenant, ''::text), COALESCE(fiscal_year, '-2147483648'::integer));
