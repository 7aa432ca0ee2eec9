"""Results: their store, statistics, tables, plots and report. No answer depends on this package."""
