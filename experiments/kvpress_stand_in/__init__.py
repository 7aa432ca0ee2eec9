"""The same presses under the real kvpress and under kvcomp's stand-in for it."""
