params: {}  # the axes of an experiment, as for Hydra's basic sweeper
