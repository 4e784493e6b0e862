"""Where transitions are kept on the device, and the structures that choose among them."""
