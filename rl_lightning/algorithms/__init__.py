"""One LightningModule per algorithm, their base class and the update mechanism."""
