"""What differs between database products."""
