"""The study that compares presses at equal bytes: docs/study.md."""
