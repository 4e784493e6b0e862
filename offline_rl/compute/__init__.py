"""How the maths meets the machine: tuned layers, devices, memory and debugging."""
