"""802.11 constants, the CSI²Q transform, a receiver and the simulator."""
