"""The places where a stack of tables can live."""
