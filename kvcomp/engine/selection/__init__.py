"""Running a `SelectorPress`: a context's `index`, a batch's `lanes`, and one `call`'s attention."""
