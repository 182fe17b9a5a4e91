"""Tables: from CSV, parquet, DataFrames and data sets to flat arrays of numbers."""
