"""`kvcomp-report`: a results folder as one HTML page, and as tables."""
