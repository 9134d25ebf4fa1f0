def probe_all(library):
    return []
