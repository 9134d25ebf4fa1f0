"""Files as they are sent: in a ZIP, in gzip, or bare."""
