"""Mirrors of ERP systems, one tenant and fiscal year at a time."""
