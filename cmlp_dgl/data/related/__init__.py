"""Related tables: their keys, joins and times."""
