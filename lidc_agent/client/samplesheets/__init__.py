"""Sample sheets as people have them: CSV, tab-separated text and Excel workbooks."""
