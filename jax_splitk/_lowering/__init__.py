"""From a product on one device to a custom call, or to the reason for leaving it to XLA."""
