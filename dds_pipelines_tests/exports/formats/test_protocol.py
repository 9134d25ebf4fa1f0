from pathlib import Path

from dds_pipelines.exports.targets import kinds


class Lines:
    extension = ".txt"

    def write(self, file, extract, now, about):
        for tile in extract.tiles():
            file.writelines(f"{value}\n".encode() for value in tile.values.to_pylist())


def test_another_format_gets_deduplicated_values_and_revisions(setup, monkeypatch):
    monkeypatch.setattr(kinds, "open_format", lambda spec: Lines())
    rows = "2024-05-01 01:00,3\n2024-05-01 00:00,1\n2024-05-01 00:00,2\n"
    setup.csv(f"time,load\n{rows}", interval="1h")
    for ending in ("_r001.txt", "_r002.txt"):
        (run,) = setup.run().json["runs"]
        assert run["file"].endswith(ending)
        assert Path(run["file"]).read_text() == "2\n3\n"
