_target_: presses.H2OPress
compression_ratio: ${ratio}
budget: ${budget}
recent_fraction: 0.5
compression_interval: 1  # as in the paper; a longer one decodes faster
