"""The one reader of rows: CSV, TSV, JSON, parquet, DataFrames and Hugging Face data sets."""
