"""The Hydra configs, installed as `kvcomp.configs`."""
