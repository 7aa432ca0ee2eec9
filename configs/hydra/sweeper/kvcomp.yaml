_target_: hydra_plugins.kvcomp_sweeper.sweeper.KVCompSweeper
params: {}  # the axes of an experiment, as for Hydra's basic sweeper
