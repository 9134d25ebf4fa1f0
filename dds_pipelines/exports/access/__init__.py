"""Who may export which series, and who may read a past export."""
