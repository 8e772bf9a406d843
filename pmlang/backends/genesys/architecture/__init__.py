"""What the machine is: its config, its graph of parts and its instruction set."""
