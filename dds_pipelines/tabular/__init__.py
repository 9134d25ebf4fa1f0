"""Table declarations, typed parsing and pandera schemas."""
