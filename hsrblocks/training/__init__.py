"""Recipe-driven training. The entry point is `hsrblocks.training.run.train`."""
