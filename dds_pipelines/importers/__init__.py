"""Full snapshots into history tables, one delivery at a time."""
