"""Front ends, which turn CSI into network inputs, and augmentation."""
