"""Full snapshots, delivered as ZIPs of CSV files, kept as history tables."""
