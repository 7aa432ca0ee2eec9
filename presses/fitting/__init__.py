"""The steps that `CondensePress` and `FitPress` share. docs/condense.md has the formulas."""
