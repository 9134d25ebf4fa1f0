# yaml-language-server: $schema=../../schemas/sources.json
kind: sql
description: The meter database. In the demo it is a schema of the platform's own database.
url: ${DDS_DATABASE_URL}
interval: 15min
values: {table: demo_meters.readings, series_column: series_id, time_column: ts, value_column: value}
catalog:
  query: |
    SELECT id AS series, station AS point, code AS variety, name, region, site, unit,
           CASE site WHEN 'customer' THEN 'confidential' END AS confidentiality
    FROM demo_meters.series
  point_fields: [name, region, site]
  variety_fields: [unit]
