"""Lightning plug-ins: resources, checkpoints, tracking and progress."""
