"""`dds gateway changes`."""


def test_it_lists_a_runs_rows_by_key_and_only_counts_a_first_load(erp):
    def changes(*options):
        return erp.dds("gateway", "changes", "erp", *options)

    assert "No run has changed a row" in changes().out
    erp.sql("INSERT INTO postings SELECT n, 'a', '2024-01-01' FROM generate_series(10, 29) n")
    erp.run()
    first = changes("--json").json
    assert ([s["added"] for s in first["slices"]], first["changes"]) == ([1, 22, 1, 1], [])

    erp.sql("""UPDATE postings SET note = 'new' WHERE id = 2; DELETE FROM postings WHERE id = 3;
        INSERT INTO postings VALUES (6, 'a', '2024-01-01')""")
    erp.run()
    erp.run()
    second, place = (
        changes("--json").json,
        {"table": "postings", "tenant": "a", "fiscal_year": 2024},
    )
    assert second["run"] == 2
    assert second["slices"] == [place | {"added": 1, "changed": 1, "removed": 1}]
    assert [(str(c["key"]["id"]), c["change"], c["columns"]) for c in second["changes"]] == [
        ("2", "changed", ["note"]),
        ("3", "removed", []),
        ("6", "added", []),
    ]
    assert "postings a 2024 changed id 2 note" in " ".join(changes().out.split())
    assert changes("--run", 1, "--json").json == first
    assert "Run 3 has changed no row" in changes("--run", 3).out
    assert changes("--run", 4).code == 2
