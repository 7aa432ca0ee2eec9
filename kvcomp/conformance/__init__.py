"""The checks that every press here passes, for authors to run on their own."""
