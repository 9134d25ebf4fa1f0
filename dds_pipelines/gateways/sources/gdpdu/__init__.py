"""Audit exports in the GDPdU (GoBD) description standard as sources."""
