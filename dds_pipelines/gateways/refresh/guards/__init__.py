"""What keeps a refresh from losing, doubling or changing rows that it must not."""
