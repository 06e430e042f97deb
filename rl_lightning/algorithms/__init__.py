"""One LightningModule per algorithm, and their base classes."""
