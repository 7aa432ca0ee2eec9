"""The speed and memory benchmark: kvcomp against kvpress and the uncompressed model."""
