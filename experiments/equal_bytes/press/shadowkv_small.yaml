# The paper's exact chunks alone would be more than a quarter of these contexts.
_target_: presses.ShadowKVPress
budget: ${budget}
rank: 32
outliers: 2
local_chunks: 1
