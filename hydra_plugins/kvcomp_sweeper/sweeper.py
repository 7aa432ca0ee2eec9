"""Hydra imports this file whenever any Hydra application starts, so it imports little itself."""

from collections.abc import Mapping

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class KVCompSweeper(Sweeper):
    """Runs the cells that differ only in their press as one job."""

    def __init__(self, params: Mapping[str, str] | None = None) -> None:
        self.params = params or {}

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        from kvcomp.evaluation.launch.run import launch_sweep

        assert self.hydra_context and self.config and self.launcher, "setup() comes first"
        params = [f"{key}={values}" for key, values in self.params.items()]
        launch_sweep(
            self.hydra_context.config_loader, self.launcher, self.config, params + arguments
        )
