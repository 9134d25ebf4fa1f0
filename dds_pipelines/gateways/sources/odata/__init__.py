"""OData v4 services and Business Central as sources."""
