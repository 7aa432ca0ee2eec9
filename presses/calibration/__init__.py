"""Fitting the learned parts of presses: `presses.calibrate` and `kvcomp-calibrate`."""
