_target_: presses.PerLayerCompressionPress
press: {_target_: presses.KnormPress}
compression_ratios: ???  # one for each layer of the model
