"""The joint graph, its sizes, and ways to describe its ops."""
