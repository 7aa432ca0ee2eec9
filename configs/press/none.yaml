# The uncompressed baseline.
