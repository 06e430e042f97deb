"""From environments to batches: the DataModule, the collector and the buffers."""
